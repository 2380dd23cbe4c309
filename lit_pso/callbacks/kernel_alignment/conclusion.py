"""What a run's first and last snapshots of the kernel come to, in plain sentences."""

from typing import NamedTuple

from torch import Tensor

from lit_pso.ntk.leave_one_out import contradictions
from lit_pso.ntk.snapshot import Snapshot

_STILL = 0.05  # The distance below which a kernel has not moved.
_TURN = 0.05  # The least change in the target's energy that counts.
_FITTED, _SLOW = 0.25, 0.7  # Of the residual: its size against the first, and its slow share.
_LAYERS, _SUSPECTS, _FEWEST_PROBES = 3, 5, 20
_OUTLYING = 6.0  # A regression's suspects miss by so many median errors, and by half of y's spread.
_RELIABLE = 0.7  # The share of labels that the other probes must predict.


class Suspects(NamedTuple):
    """The probes whose targets the others contradict most.

    Attributes:
        rows: Their places among the probes, the worst first.
        notes: For each, its target and what the others predict.
        agreement: For classes, the share of all labels that the others predict.
    """

    rows: list[int]
    notes: list[str]
    agreement: float | None


def suspects_of(snapshot: Snapshot, target: Tensor | None) -> Suspects | None:
    """Find them, if there are enough probes and each has one label or one number as its target."""
    if target is None or not target.numel() == len(snapshot.gram) >= _FEWEST_PROBES:
        return None
    if snapshot.pairs.resolved.sum() < 2 <= len(snapshot.pairs.values):  # A dead kernel finds none.
        return None
    y = target.flatten()
    classes = not y.is_floating_point() or bool(((y == 0) | (y == 1)).all())
    scores, predicted = contradictions(snapshot.gram, y.long() if classes else y)
    scores, predicted, y = scores.cpu(), predicted.flatten().cpu(), y.cpu().to(predicted.dtype)
    odd = predicted != y if classes else scores > max(0.5, _OUTLYING * float(scores.median()))
    rows = [row for row in scores.argsort(descending=True).tolist() if odd[row]][:_SUSPECTS]
    form = "labelled {:.0f}, looks like {:.0f}" if classes else "has {:.3g}, the others say {:.3g}"
    notes = [form.format(y[row], predicted[row]) for row in rows]
    return Suspects(rows, notes, 1 - odd.float().mean().item() if classes else None)


def conclusion(first: Snapshot, last: Snapshot, sampled: bool = False) -> list[str]:
    """Say whether the kernel moved and turned, which layers carry it, and what is left to learn.

    A `sampled` residual is a force on random samples, as PSO's is, and so never vanishes.
    """
    if last.pairs.resolved.sum() < 2 <= first.pairs.resolved.sum():
        return [
            "The network has died: its kernel cannot tell one probe from another. Standardise the "
            "inputs. If they already are, lower the learning rate, or use an activation that does "
            "not saturate."
        ]
    left = _force(last) if sampled else _residual(first, last)
    sentences = [_movement(last), _turning(first, last), _layers(last), left]
    return [sentence for sentence in sentences if sentence]


def suspects_sentence(suspects: Suspects, names: list[str]) -> str:
    """List them under these names."""
    if not suspects.rows:
        return "No probe's target is contradicted by the others."
    listed = "; ".join(f"{name} {note}" for name, note in zip(names, suspects.notes, strict=True))
    sentence = f"The most suspect targets: {listed}."
    if suspects.agreement is not None and suspects.agreement < _RELIABLE:
        sentence += (
            f" That is weak evidence, since the other probes predict only {suspects.agreement:.0%} "
            "of all labels."
        )
    return sentence + " ntk.suspect_labels checks every row."


def _movement(last: Snapshot) -> str:
    distance = float(last.scalars["distance"])
    if distance < _STILL:
        return (
            f"The kernel barely moved (distance {distance:.2f}), so the network kept the features "
            "that it started with."
        )
    return f"The kernel moved (distance {distance:.2f}, where 0 is the same and 1 is unrelated)."


def _turning(first: Snapshot, last: Snapshot) -> str | None:
    if "target" not in first.energies or "target" not in last.energies:
        return None
    before, after = (float(s.energies["target"][-1]) for s in (first, last))
    k, chance = len(last.pairs.values), len(last.pairs.values) / len(last.gram)
    verdict = "did not turn towards the target"
    if abs(after - before) > _TURN:
        verdict = "turned towards the target" if after > before else "turned away from the target"
    elif after > 1 - 2 * _TURN:
        verdict = "suited the target from the start"
    sentence = (
        f"It {verdict}: the top {k} eigenvectors held {before:.0%} of the target at first and hold "
        f"{after:.0%} now, where chance gives {chance:.0%}."
    )
    if after < min(0.5, 2 * chance, before + _TURN):
        sentence += " That is no better than chance, so the kernel does not suit this target."
    return sentence


def _layers(last: Snapshot) -> str:
    ranked, named, total = sorted(last.layer_shares.items(), key=lambda item: -item[1]), [], 0.0
    for name, share in ranked[:_LAYERS]:
        if total < 0.9:
            named.append(f"{name or 'the network itself'} ({share:.0%})")
            total += share
    if len(named) == 1:
        return f"One layer carries it: {named[0]}."
    return f"The layers that carry the most are {', '.join(named[:-1])} and {named[-1]}."


def _force(last: Snapshot) -> str | None:
    if "residual" not in last.energies:
        return None
    share, k = float(last.energies["residual"][-1]), len(last.pairs.values)
    chance = k / len(last.gram)
    sentence = (
        f"The top {k} eigenvectors hold {share:.0%} of the net force, where chance gives "
        f"{chance:.0%}."
    )
    if share < 2 * chance:
        return f"{sentence} So the forces are in balance along the shapes that are learnt quickly."
    return f"{sentence} So the forces are not yet in balance, and the surface is still moving."


def _residual(first: Snapshot, last: Snapshot) -> str | None:
    if "residual" not in first.energies or "residual" not in last.energies:
        return None
    before, after = (float(s.functions["residual"].square().mean().sqrt()) for s in (first, last))
    if not before or not after:
        return None
    slow, k = 1 - float(last.energies["residual"][-1]), len(last.pairs.values)
    sentence = (
        f"The residual is {after / before:.0%} of its first size, and {max(0, slow):.0%} of it "
        f"lies beyond the top {k} eigenvectors, where learning is slow."
    )
    if "target" not in last.energies:  # Then nothing says how small it can get.
        return sentence
    if after < _FITTED * before:
        return f"{sentence} Little is left to learn on the probes."
    if slow > _SLOW and (shapes := int(last.pairs.resolved.sum())) <= k // 4:
        return (
            f"{sentence} All but {shapes} of the eigenvalues are zero, so the units may be "
            "saturated. Standardise the inputs, or use a larger network."
        )
    if slow > _SLOW and last.energies["target"][-1] > first.energies["target"][-1] + _TURN:
        return f"{sentence} More steps may still help, if the kernel goes on turning."
    if slow > _SLOW:
        return (
            f"{sentence} What is left is noise, or detail too fine for this kernel to learn soon."
        )
    return f"{sentence} The rest is quick to learn, so train longer, or lower the rate if it jumps."
