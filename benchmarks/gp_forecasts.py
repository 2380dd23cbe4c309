"""How well `gp_regression.yaml` forecasts real series, with and without its random walk.

python -m benchmarks.gp_forecasts

It needs `pip install pmdarima`, for the series and for its automatic ARIMA. Each series is cut off
at four lengths, and the latest fifth of each is forecast. The error and the log-likelihood are in
standard deviations of the whole series. The walk's rate was chosen on other series.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pmdarima
import torch
from scipy.stats import norm
from statsmodels.datasets import elnino, macrodata

from benchmarks.fitting import fit, tested
from lit_pso.data import TensorData
from lit_pso.modules.gp.series import stop_walk

FIGURES = "rmse", "log_likelihood", "coverage"


def series() -> Iterator[tuple[np.ndarray, int]]:
    """Each series, and the length of its season."""
    for name, season in ("ausbeer", 4), ("austres", 4), ("woolyrnq", 4), ("lynx", 1):
        yield getattr(pmdarima.datasets, f"load_{name}")(), season
    yield pmdarima.datasets.load_heartrate(), 1
    yield elnino.load_pandas().data.to_numpy()[-20:, 1:].ravel(), 12
    for name in "tbilrate", "realinv", "realgovt", "realcons", "infl", "pop":
        yield macrodata.load_pandas().data[name].to_numpy(), 1


def by_arima(y: np.ndarray, ahead: int, season: int) -> list[float]:
    """The same figures for the peer, which is told the season."""
    model = pmdarima.auto_arima(y[:-ahead], m=season, max_P=1, max_Q=1, error_action="ignore")
    forecast = model.arima_res_.get_forecast(ahead)
    errors, std = y[-ahead:] - forecast.predicted_mean, forecast.se_mean
    covered = np.abs(errors) < 1.96 * std
    return [math.sqrt(np.mean(errors**2)), norm.logpdf(errors, 0, std).mean(), covered.mean()]


def main() -> None:
    """Print the mean and the median of each figure, over all the forecasts."""
    torch.set_num_threads(1)
    rows = []
    for whole, season in series():
        whole = (whole := whole[~np.isnan(whole)]) / whole.std()
        for share in 1, 0.85, 0.7, 0.55:
            y = whole[: int(share * len(whole))]
            data = TensorData(pd.DataFrame({"time": range(len(y))}), y, test_fraction=0.2)
            model, _ = fit("gp_regression", data, 0)
            for name in "ours", "without the walk":
                figures = tested(model, data)
                rows.append([name, *(figures[f"test/{figure}"] for figure in FIGURES)])
                stop_walk(model)
            rows.append(["ARIMA", *by_arima(y, len(data.split("test")), season)])
    table = pd.DataFrame(rows, columns=["method", *FIGURES]).groupby("method", sort=False)
    print(table.agg(["mean", "median"]).round(3))


if __name__ == "__main__":
    main()
