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
    # Of its run, or of its group of seeds.
    number: int
    points: str
    # The outline of the lows and highs, where they differ.
    band: str
    dots: list[tuple[str, str]]
    # x, step and value of each point and, with a band, its low and high. The page's script draws from these.
    readings: list[list[float]]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: int = BOTTOM
    end: int = TOP
    logarithmic: bool = False

    def place(self, values: Floats) -> Floats:
        scale = np.log10 if self.logarithmic else np.asarray
        low, high = scale(self.low), scale(self.high)
        share = (scale(np.clip(values, self.low, self.high)) - low) / (high - low)
        return np.asarray(self.start + share * (self.end - self.start))

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        values = self._powers() if self.logarithmic else []
        if len(values) < 3:
            rough = max((self.high - self.low) / 6, whole)
            unit = 10.0 ** math.floor(math.log10(rough))
            gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
            values = [gap * count for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        return list(zip(self.place(np.array(values)).round(1).tolist(), map(_label, values), strict=True))

    def _powers(self) -> list[float]:
        first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
        if last - first > 1:
            return [10.0**power for power in range(first, last + 1, (last - first) // 6 + 1)]
        values = (factor * 10.0**power for power in range(first - 1, last + 1) for factor in (1, 2, 5))
        return [value for value in values if self.low <= value <= self.high]


@dataclass(frozen=True)
class Chart:
    name: str
    x_ticks: list[tuple[float, str]]
    # The first is drawn, and the reader may switch to the other.
    y_axes: list[Axis]
    lines: list[Line]
    means: list[Line]
    # The groups whose mean ends before one of their runs does.
    cut_short: set[int]


def lay_out(name: str, curves: dict[int, Curve], means: dict[int, Curve], cut_short: set[int]) -> Chart:
    """`curves` maps a run's number to its curve, and `means` a group's. Each has a point at least."""
    last_step = max(float(curve.steps[-1]) for curve in curves.values())
    # The last point is the mean of several steps, and a tick just beyond it is worth having.
    x, y_axes = Axis(0, max(1, last_step * 1.005), LEFT, RIGHT), _y_axes(list(curves.values()))
    lines, mean_lines = ([_line(*each, x, y_axes[0]) for each in some.items()] for some in (curves, means))
    return Chart(name, x.ticks(whole=True), y_axes, lines, mean_lines, cut_short)


def _y_axes(curves: list[Curve]) -> list[Axis]:
    """Negative values have no logarithm. A zero, as at a schedule's end, lies on the axis's lower edge."""
    values = np.concatenate([each for curve in curves for each in (curve.lows, curve.highs)]).clip(-_LARGEST, _LARGEST)
    low, high = float(values.min()), float(values.max())
    margin = max(0.04 * (high - low), 1e-6 * abs(high)) if high > low else abs(high) / 10 or 1
    linear = Axis(low - max(margin, 1 / _LARGEST), high + max(margin, 1 / _LARGEST))
    least = float(values[values > 1 / _LARGEST].min(initial=_LARGEST))
    if low < 0 or high < 1.001 * least:
        return [linear]
    factor = min(math.exp(0.04 * (math.log(high) - math.log(least))), 10)
    logarithmic = Axis(least / factor, high * factor, logarithmic=True)
    # A loss that falls by orders of magnitude would lie flat along a linear axis; a decaying rate would not.
    median = float(np.median(np.concatenate([curve.means for curve in curves])))
    return [logarithmic, linear] if low == least and high > max(100 * low, 10 * median) else [linear, logarithmic]


def _line(number: int, curve: Curve, x: Axis, y: Axis) -> Line:
    xs, has_band = x.place(curve.steps), not np.array_equal(curve.lows, curve.highs)
    middle, lows, highs = (_points(xs, y.place(values)) for values in (curve.means, curve.lows, curve.highs))
    # More, where the values differ only far behind the point.
    digits = 5 + max(0, int(math.log10(max(abs(y.low), abs(y.high)) / (y.high - y.low))))
    columns = [curve.means, *((curve.lows, curve.highs) if has_band else ())]
    values = np.stack(columns, 1).clip(-_LARGEST, _LARGEST).tolist()
    return Line(
        number=number,
        points=" ".join(map(",".join, middle)),
        band=" ".join(map(",".join, highs + lows[::-1])) if has_band else "",
        dots=middle if len(middle) <= _MOST_POINTS_WITH_DOTS else [],
        readings=[
            [round(place, 1), round(step), *(float(f"{value:.{digits}g}") for value in own)]
            for place, step, own in zip(xs.tolist(), curve.steps.tolist(), values, strict=True)
        ],
    )


def _points(xs: Floats, ys: Floats) -> list[tuple[str, str]]:
    return [(f"{x:.4g}", f"{round(y, 1):g}") for x, y in zip(xs.tolist(), ys.tolist(), strict=True)]


def _label(value: float) -> str:
    """With as few digits as spell it."""
    value = float(f"{value:.9g}")
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1000 * size:
            return f"{value / size:.9g}{suffix}"
    return f"{value + 0:.9g}".replace("e-0", "e-").replace("e+", "e")
