"""Each task's trivial baselines on the same validation rows, and its reasons for doubt."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lit_pso.data import Batch, Schema
from lit_pso.data.scaling import skewed
from lit_pso.gp.outliers import gross
from lit_pso.metrics import Divergence, baselines
from lit_pso.modules.verdict import Verdict

_LEAST_HELD_OUT, _PREDICTED_ROWS = 5, 1024
_UNRELATED = (
    "the inputs say nothing of the target, the rows are too few for its detail, or outliers hide it"
)


def judge_density(verdict: Verdict, train: Tensor, val: Tensor, given: int, strict: bool) -> None:
    """Beside a Gaussian and, if the first columns are given, a linear model."""
    own, (x, y) = verdict.metrics["log_likelihood"], train.tensor_split([given], 1)
    models = {"a Gaussian": baselines.gaussian(y)}
    if given:
        verdict.needs_rows(len(train))
        models["a linear model"] = baselines.linear(x, y, val[:, :given])
    gains = {}
    for name, model in models.items():
        value = float(model.log_prob(val[:, given:]).mean())
        verdict.baselines[name], gains[name] = {"log_likelihood": value}, own - value
    if strict and (not given or verdict.must_beat("a Gaussian", gains["a Gaussian"], _UNRELATED)):
        verdict.must_match(name, gains[name], y.shape[1])


def judge_table(verdict: Verdict, independent: Tensor) -> None:
    """Beside the log-likelihoods that each column's own distribution gives the rows."""
    verdict.baselines["independent columns"] = {"log_likelihood": float(independent.mean())}
    gain = verdict.metrics["log_likelihood"] - float(independent.mean())
    verdict.must_match("independent columns", gain)


def judge_regression(
    verdict: Verdict,
    train: Batch,
    val: Batch,
    schema: Schema,
    predict: Callable[[Tensor], Tensor],
    least_squares: bool = True,
) -> None:
    """Beside the mean and a linear model, target by target. `predict` gives the model's means."""
    assert train.y is not None
    assert val.y is not None
    if len(val) < _LEAST_HELD_OUT:
        verdict.doubts.append(f"{len(val)} validation rows are too few to check the fit on.")
    models = {
        "the mean": baselines.linear(train.x[:, :0], train.y, val.x[:, :0]),
        "a linear model": baselines.linear(train.x, train.y, val.x),
    }
    errors = {name: (val.y - model.mean).square().mean(0) for name, model in models.items()}
    for name, model in models.items():
        each = torch.distributions.Normal(model.mean, model.stddev).log_prob(val.y).sum(1)
        figures = {"log_likelihood": float(each.mean()), "rmse": float(errors[name].mean().sqrt())}
        verdict.baselines[name] = {k: v for k, v in figures.items() if k in verdict.metrics}
    some = val.y[:_PREDICTED_ROWS]
    missed = some - predict(val.x[:_PREDICTED_ROWS]).cpu().reshape(some.shape)
    bulk = [_gain_in_bulk(missed, (val.y - m.mean)[:_PREDICTED_ROWS]) for m in models.values()]
    for index, target in enumerate(schema.targets):
        own = verdict.metrics.get(f"rmse_{target.name}", verdict.metrics["rmse"])
        blind, informed = (
            float((squares[index].sqrt() / own).log().fmax(gain[index]))
            for squares, gain in zip(errors.values(), bulk, strict=True)
        )
        which = f" for {target.name!r}" if schema.targets[1:] else ""
        if verdict.must_beat(f"the mean{which}", blind, _UNRELATED):
            verdict.must_match(f"a linear model{which}", informed)
    x, y = (torch.cat([a[:512], b[:512]]) for a, b in ((train.x, val.x), (train.y, val.y)))
    if least_squares:
        _judge_errors(verdict, y, predict(x).cpu().reshape(y.shape), schema)
    coverage = verdict.metrics.get("coverage", 1.0)
    if coverage < 0.9 - 3 * math.sqrt(0.05 / verdict.rows):
        verdict.doubts.append(
            f"the 95% intervals cover only {coverage:.0%} of the validation rows. Perhaps those "
            "are unlike the training rows."
        )


def _gain_in_bulk(own: Tensor, other: Tensor) -> Tensor:
    """The log-ratio of two models' RMSEs without the outliers of both, or NaN if there are none."""
    kept = ~(gross(own) & gross(other))
    gain = ((other * kept).norm(dim=0) / (own * kept).norm(dim=0)).log()
    return gain.masked_fill(kept.all(0), math.nan)


def _judge_errors(verdict: Verdict, y: Tensor, predicted: Tensor, schema: Schema) -> None:
    """Doubt least squares where a few of some (N, targets) rows, or a few decades, decide it."""
    errors, spans = (y - predicted).abs(), skewed(y)[1] > 0
    for index, target in enumerate(schema.targets):
        own, values = errors[:, index].square().sort().values, y[:, index]
        most = own[-max(1, len(own) // 20) :].sum() / own.sum()
        spread = (values - values.median()).abs().median()
        if spans[index] and own.mean().sqrt() > spread / 4:
            verdict.doubts.append(
                f"{target.name!r} spans decades or has heavy tails, so its largest values decide "
                "the fit and its noise. Predict its logarithm, or its asinh."
            )
        elif len(own) >= 100 and most > 0.7 and own.mean().sqrt() > spread / 5 > 0:
            verdict.doubts.append(
                f"a twentieth of the rows hold {most:.0%} of the squared error in {target.name!r}, "
                "so they decide the fit and its intervals. Perhaps they are outliers, or the noise "
                "varies widely."
            )


def judge_classifier(verdict: Verdict, train: Tensor, val: Tensor, classes: int) -> None:
    """Beside the shares of the classes."""
    verdict.needs_rows(len(train))
    shares = baselines.class_shares(train, classes)
    value, accuracy = float(shares[val].mean()), float((val == shares.argmax()).double().mean())
    verdict.baselines["the class shares"] = {"log_likelihood": value, "accuracy": accuracy}
    gain, right = verdict.metrics["log_likelihood"] - value, verdict.metrics["accuracy"]
    if gain < 0 and right > accuracy + 3 * math.sqrt(0.25 / len(val)):
        verdict.doubts.append(
            "the labels beat the class shares, but the probabilities do not, since they are too "
            "sure. Perhaps the fit was too short, or is not calibrated."
        )
    else:
        verdict.must_beat("the class shares", gain, _UNRELATED)


def judge_ratio(verdict: Verdict, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor]) -> None:
    """Beside equal densities, and the ratio of a Gaussian for each sample."""
    verdict.needs_rows(min(map(len, train)))
    up, down = map(baselines.gaussian, train) if train[0].ndim == 2 else (None, None)
    verdict.baselines["equal densities"] = {"logistic_loss": 2 * math.log(2), "kl": 0.0}
    if up and down:
        heights = [up.log_prob(x) - down.log_prob(x) for x in val]
        figures = {name: float(Divergence(name)(*heights)) for name in ("logistic_loss", "kl")}
        verdict.baselines["two Gaussians"] = figures
    own = verdict.metrics["logistic_loss"]
    blind, *informed = ((b["logistic_loss"] - own) / 2 for b in verdict.baselines.values())
    if informed and informed[0] < blind - 0.01:
        verdict.must_match("two Gaussians", informed[0])
    else:  # Two samples may well be of one distribution, so a tie is an answer.
        verdict.must_match("equal densities", blind)
    for name in ("kl", "reverse_kl"):
        _require_positive(verdict, name)


def judge_information(verdict: Verdict, train: Tensor, val: Tensor, schema: Schema) -> None:
    """Beside a Gaussian's mutual information, and between zero and either side's entropy."""
    given, name = schema.conditions.features, "mutual_information"
    own, error = verdict.metrics[name], verdict.metrics[f"{name}_se"]
    x, y = train.tensor_split([given], 1)
    gaussian = baselines.gaussian_information(x, y, val[:, :given], val[:, given:])
    verdict.baselines |= {"independence": {name: 0.0}, "a Gaussian": {name: gaussian}}
    for side, names in ((x, schema.inputs[: schema.given]), (y, schema.inputs[schema.given :])):
        if (side == side[0]).all():
            verdict.doubts.append(f"{names[0].name!r} is constant, so it holds no information.")
            return
    verdict.needs_rows(len(train))
    verdict.must_match("independence", own)
    _require_positive(verdict, name)
    bounds = [bound for side in (x, y) if (bound := baselines.entropy(side)) is not None]
    if bounds and own > min(bounds) + 0.03 + 3 * error:
        verdict.doubts.append(
            f"the estimate is above {min(bounds):.3f}, the entropy of one side, which bounds it. "
            "Perhaps that side decides the other, and the bound is the answer."
        )
    elif not bounds and _is_decided(x, y, own):
        verdict.doubts.append(
            "one side nearly decides a column of the other, so the information may be far higher, "
            "or infinite. Perhaps a column is copied or computed from the others."
        )


def judge_shortfall(verdict: Verdict, rows: Tensor, log_ratio: Tensor, schema: Schema) -> None:
    """Doubt a mutual information well below that of one pair of columns, which bounds it."""
    given, own = schema.conditions.features, float(log_ratio.mean())
    pairs = baselines.neighbour_information(*rows.tensor_split([given], 1))
    if own < 0.9 * (best := float(pairs.max())) - 0.02 - 1 / math.sqrt(len(rows)):
        i, j = divmod(int(pairs.argmax()), pairs.shape[1])
        a, b = schema.feature_names[i], schema.feature_names[given + j]
        verdict.doubts.append(
            f"the estimate is too low: nearest neighbours find {best:.2f} nats between {a!r} and "
            f"{b!r} alone. Perhaps the rows are too few for fine detail, or for heavy tails."
        )


def judge_draws(verdict: Verdict, train: Tensor, draws: Tensor, schema: Schema) -> None:
    """Doubt draws that misplace a column, alone or given the others. Both samples are scaled."""
    verdict.needs_rows(len(train))
    chance, names = 1.3 / math.sqrt(len(train)), schema.feature_names
    gap, index = baselines.distribution_gaps(train, draws).max(0)
    if gap > 0.05 + chance:
        verdict.doubts.append(
            f"the draws misplace {gap:.0%} of column {names[index]!r}. Perhaps it has a spike, few "
            "values or a rare group, which configs/density.yaml learns better."
        )
    elif len(names) > 1:
        known, others = draws.chunk(2)
        residuals = (baselines.neighbour_residuals(known, x) for x in (train, others))
        gap, index = baselines.distribution_gaps(*residuals).max(0)
        if gap > 0.03 + chance:
            verdict.doubts.append(
                f"given the other columns, the draws misplace {gap:.0%} of {names[index]!r}. "
                "Perhaps the fit did not converge: try another seed, or configs/density.yaml."
            )


def judge_score(verdict: Verdict, z: Tensor, val: Tensor, std: Tensor, schema: Schema) -> None:
    """Beside a Gaussian's score, on standardised rows. Doubt columns that are not smooth."""
    verdict.needs_rows(len(z))
    model = baselines.gaussian(z)
    precision = model.precision_matrix
    each = (((val - model.mean) @ precision).square() / 2 - precision.diagonal()).mean(0)
    figures = {"score_matching_loss": each / std.square(), "standardised_loss": each}
    verdict.baselines["a Gaussian"] = {name: float(v.sum()) for name, v in figures.items()}
    gain = (float(each.sum()) - verdict.metrics["standardised_loss"]) / float(precision.trace())
    verdict.must_match("a Gaussian", gain, columns=4)
    ranked, window = z.sort(0).values, max(8, len(z) // 20)
    narrowest = (ranked[window:] - ranked[:-window]).amin(0) if len(z) > window else z.std(0)
    steps = z.new_tensor([column.resolution for column in schema.inputs]) / std
    for faulty, cause in (
        (narrowest < 0.015, "has a spike, heavy tails or decades of range"),
        (steps > 0.5, "has few values or is constant"),
        (precision.diagonal() > 2500, "is a linear function of other columns"),
    ):
        if faulty.any():
            name = schema.feature_names[int(faulty.nonzero()[-1])]
            verdict.doubts.append(
                f"column {name!r} {cause}, so no smooth score fits it. Transform or exclude it."
            )


def _require_positive(verdict: Verdict, name: str) -> None:
    if (value := verdict.metrics[name]) < -0.01 - 2 * verdict.metrics[f"{name}_se"]:
        verdict.doubts.append(
            f"val/{name} is {value:.3g}, and cannot truly be below zero. Perhaps the validation "
            "rows are unlike the training rows, or too few."
        )


def _is_decided(x: Tensor, y: Tensor, information: float) -> bool:
    """Whether a linear model leaves no noise, or explains little of a very high information."""
    model = baselines.linear(x, y, x)
    linear = float(model.log_prob(y).mean() - baselines.gaussian(y).log_prob(y).mean())
    is_high = information > max(math.log(len(x)) / 2, linear + 1)
    return is_high or bool((model.scale_tril[0].norm(dim=1) < 1e-3 * y.std(0)).any())
