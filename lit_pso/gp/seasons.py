"""Periods that stand out in the spectrum of a series, whose times may be uneven."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import median_filter

_FEWEST_CYCLES, _OVERSAMPLING, _LONGEST = 2.5, 8, 2**22
_HARMONICS, _HIGHEST = 4, 6
_ENOUGH = 0.9  # A shorter season will do if it holds this share of a longer one's power.


def strongest_frequency(
    time: np.ndarray, y: np.ndarray, others: np.ndarray, known: Sequence[float] = ()
) -> tuple[float, float, int]:
    """The strongest season that is new: its frequency, its power and its strongest harmonic.

    A cubic trend, the linear effects of the (N, k) other inputs and the known seasons are taken out
    first. A peak counts only if it stands far above the spectrum around it, so that the slow
    wandering of a series is not taken for a season. Where there is no peak, all three are zero.

    A sharp season, such as December's sales, has most of its power in its harmonics. So the highest
    peak is divided by whichever number makes the most of the other peaks its multiples too.

    Example:
        >>> t = np.arange(200.0)
        >>> y = t / 50 + np.sin(2 * np.pi * t / 12)
        >>> round(1 / strongest_frequency(t, y, np.empty((200, 0)))[0])
        12
    """
    if len(times := np.unique(time)) < 20:
        return 0.0, 0.0, 0
    span, gap = times[-1] - times[0], float(np.median(np.diff(times)))
    angles = 2 * math.pi * np.outer(time, np.outer(known, range(1, _HARMONICS + 1)))
    basis = [np.vander((time - times[0]) / span, 4), others, np.sin(angles), np.cos(angles)]
    design = np.column_stack(basis)
    residual = y - design @ np.linalg.lstsq(design, y)[0]
    residual = residual.clip(*np.quantile(residual, [0.01, 0.99]))

    step = max(gap / 4, _OVERSAMPLING * span / _LONGEST)
    length = 2 ** math.ceil(math.log2(_OVERSAMPLING * span / step))
    binned = np.bincount(((time - times[0]) / step).round().astype(int), residual - residual.mean())
    frequencies = np.fft.rfftfreq(length, step)
    frequencies = frequencies[frequencies <= 0.5 / max(gap, 2 * step)]
    power = np.abs(np.fft.rfft(binned, length)[: len(frequencies)]) ** 2 / len(time)

    stride = max(1, round(length * step / span))  # Powers this far apart are independent.
    floor = median_filter(power[::stride], 21, mode="mirror").repeat(stride)[: len(power)]
    allowed = power > 2 * (math.log(len(power) / stride + 1) + 4) * floor
    allowed &= (frequencies * span >= _FEWEST_CYCLES) & (power >= np.roll(power, 1))

    def distance(frequency: float) -> np.ndarray:
        """From each frequency to the nearest multiple of this one, in cycles over the series."""
        return span * np.abs(frequencies - (frequencies / frequency).round().clip(1) * frequency)

    for frequency in known:
        allowed &= distance(frequency) > 2
    if not (peaks := power * (allowed & (power >= np.roll(power, -1)))).any():
        return 0.0, 0.0, 0
    highest = float(frequencies[peaks.argmax()])
    harmonics = range(1, 1 + min(_HIGHEST, int(highest * span / _FEWEST_CYCLES)))
    totals = {k: float(peaks[distance(highest / k) < 0.5].sum()) for k in harmonics}
    harmonic = min(k for k in harmonics if totals[k] > _ENOUGH * max(totals.values()))
    return highest / harmonic, totals[harmonic], harmonic
