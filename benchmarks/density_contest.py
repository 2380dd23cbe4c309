"""`density.yaml` against flows, a mixture and KDE at equal CPU time, over three seeds.

A seed fixes the split and the fit. Peers get our dequantising and our warps of skewed columns. For
each table, each peer's setting is chosen on the first seed's validation rows, at no charge to its
time. Name tables to run only those.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.density_peers import PEERS, LogProb
from benchmarks.fitting import DATA, fit, tested
from datamodules import Table
from lit_pso.data.scaling import DensityScaling, linear_residuals

TABLES: dict[str, tuple[str, int | str]] = {
    "white": ("tables/winequality-white.csv", "quality"),
    "magic": ("tables/magic04.data", -1),
    "protein": ("regression/protein/data.csv.gz", -1),
}


def peer_scores(
    data: Table, seconds: float, whiten: bool, peer: Callable[..., LogProb]
) -> list[float]:
    """A peer's validation and test log-likelihoods, in the file's units."""
    train, val, test = (data.split(name).x for name in ("train", "val", "test"))
    scaling = DensityScaling(train.shape[1])
    scaling.fit(train)
    basis = linear_residuals(scaling(train)) if whiten else torch.eye(train.shape[1]).double()

    def scaled(x: torch.Tensor) -> torch.Tensor:
        return (scaling(x) @ basis).float()

    torch.manual_seed(data.seed)
    log_prob = peer(scaled(train), scaled(val), seconds)
    return [
        float((log_prob(scaled(x)) + scaling.log_det(x)).mean() + basis.logdet())
        for x in (val, test)
    ]


def contest(name: str, seeds: int, peers: list[str]) -> None:
    """Print each seed's test log-likelihoods, and then their means and our lead over each peer."""
    scores, settings = defaultdict(list), {peer: PEERS[peer] for peer in peers}
    for seed in range(seeds):
        data = Table(DATA / TABLES[name][0], exclude=[TABLES[name][1]], seed=seed)
        model, seconds = fit("density", data, seed)
        metrics = tested(model, data)
        row = {"ours": metrics["test/log_likelihood"], "down": metrics["test/down_log_likelihood"]}
        for peer, tried in settings.items():
            results = [peer_scores(data, seconds, *setting) for setting in tried]
            best = int(np.nanargmax([val for val, _ in results]))
            settings[peer], row[peer] = [tried[best]], results[best][1]
        for key, value in (row | {"seconds": seconds}).items():
            scores[key].append(value)
        print(
            name, seed, *(f"{key} {values[-1]:.3f}" for key, values in scores.items()), flush=True
        )
    print(f"{name}: {np.mean(scores.pop('seconds')):.0f} s, ours {np.mean(scores['ours']):.2f}")
    for key in ("down", *peers):
        lead = np.subtract(scores["ours"], scores[key])
        error = lead.std(ddof=1) / np.sqrt(seeds) if seeds > 1 else np.nan
        print(
            f"  {key} {np.mean(scores[key]):.2f}, lead {lead.mean():+.2f} +- {error:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()
    for table in args.tables:
        contest(table, args.seeds, args.peers)
