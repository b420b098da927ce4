"""Lay out one metric's curves as SVG shapes, so that the page needs no plotting library."""

import math
from dataclasses import dataclass

import numpy as np

from toolkit.report.curves import Curve, Floats

WIDTH, HEIGHT = 420, 230
LEFT, RIGHT, TOP, BOTTOM = 54, 406, 10, 206
# Beyond this, an axis's own arithmetic would overflow.
_LARGEST = 1e300
_MOST_POINTS_WITH_DOTS = 25


@dataclass(frozen=True)
class Line:
    run: int
    points: str
    # The outline of the lowest and highest values, where a point stands for several steps.
    band: str
    dots: list[tuple[str, str]]
    # x, step and value of each point, for the read-out under the pointer.
    readings: list[tuple[int, int, float]]


@dataclass(frozen=True)
class Chart:
    name: str
    logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: int
    end: int
    logarithmic: bool = False

    def place(self, values: Floats) -> Floats:
        scale = np.log10 if self.logarithmic else np.asarray
        low, high = scale(self.low), scale(self.high)
        share = (scale(np.clip(values, self.low, self.high)) - low) / (high - low)
        return np.asarray(self.start + share * (self.end - self.start))

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        if self.logarithmic:
            first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
            values = [10.0**power for power in range(first, last + 1, (last - first) // 6 + 1)]
        else:
            rough = max((self.high - self.low) / 6, whole)
            unit = 10.0 ** math.floor(math.log10(rough))
            gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
            values = [gap * count for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return list(zip(self.place(np.array(values)).round(1).tolist(), _labels(values), strict=True))


def lay_out(name: str, curves: dict[int, Curve]) -> Chart:
    """`curves` maps a run's number to its curve. Each has a point at least."""
    low = max(-_LARGEST, min(min(float(curve.lows.min()) for curve in curves.values()), _LARGEST))
    high = max(low, min(max(float(curve.highs.max()) for curve in curves.values()), _LARGEST))
    means = np.concatenate([curve.means for curve in curves.values()])
    # A loss that falls by orders of magnitude would lie flat along a linear axis; a decaying rate would not.
    logarithmic = low > 1 / _LARGEST and high > 100 * low and high > 10 * float(np.median(means))
    if not logarithmic:
        margin = max(0.04 * (high - low), 1e-6 * abs(high), 1 / _LARGEST) if high > low else abs(high) / 10 or 1
        low, high = low - max(margin, 1 / _LARGEST), high + max(margin, 1 / _LARGEST)
    last_step = max(float(curve.steps[-1]) for curve in curves.values())
    # The last point is the mean of several steps, and a tick just beyond it is worth having.
    x, y = _Axis(0, max(1, last_step * 1.005), LEFT, RIGHT), _Axis(low, high, BOTTOM, TOP, logarithmic)
    lines = [_line(run, curve, x, y) for run, curve in curves.items()]
    return Chart(name, logarithmic, x.ticks(whole=True), y.ticks(), lines)


def _line(run: int, curve: Curve, x: _Axis, y: _Axis) -> Line:
    xs = x.place(curve.steps)
    middle, lows, highs = (_points(xs, y.place(values)) for values in (curve.means, curve.lows, curve.highs))
    readings = zip(xs.tolist(), curve.steps.tolist(), curve.means.tolist(), strict=True)
    return Line(
        run=run,
        points=" ".join(map(",".join, middle)),
        band=" ".join(map(",".join, highs + lows[::-1])) if lows != highs else "",
        dots=middle if len(middle) <= _MOST_POINTS_WITH_DOTS else [],
        readings=[(round(place), round(step), float(f"{mean:.5g}")) for place, step, mean in readings],
    )


def _points(xs: Floats, ys: Floats) -> list[tuple[str, str]]:
    return [(f"{x:.4g}", f"{round(y, 1):g}") for x, y in zip(xs.tolist(), ys.tolist(), strict=True)]


def _labels(values: list[float]) -> list[str]:
    """With as few digits as spell each value."""
    return [_label(float(f"{value:.9g}")) for value in values]


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1000 * size:
            return f"{value / size:.9g}{suffix}"
    return f"{value + 0:.9g}".replace("e-0", "e-").replace("e+", "e")
