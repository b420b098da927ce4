"""Interpolation, pooling, padding and `grid_sample`. The stand-ins for CUDA are portable, as their operations are."""

from functools import partial
from typing import Any

from torch import Tensor

from toolkit.arithmetic.kernels import grid_sample, indexing, resampling
from toolkit.arithmetic.kernels.resampling import Filter
from toolkit.arithmetic.portable.table import Takes, kernel, refuse

_FILTERS: dict[str, Filter] = {
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": resampling.linear,
    "upsample_bicubic2d": resampling.cubic,
    "_upsample_bilinear2d_aa": resampling.smoothed_linear,
    "_upsample_bicubic2d_aa": resampling.smoothed_cubic,
}
_NEAREST: dict[str, Filter] = {
    "upsample_nearest": resampling.nearest,
    "_upsample_nearest_exact": partial(resampling.nearest, offset=0.5),
}
_SOURCES = {"reflection": resampling.reflected, "replication": resampling.replicated}


def _resize(taps_of: Filter, inputs: Tensor, *rest: Any) -> Tensor:
    """Even for bytes, torch's kernels round in a way of their own on each processor."""
    if not inputs.is_floating_point():
        return resampling.interpolation(taps_of, inputs.float(), *rest).round().clamp(0, 255).to(inputs.dtype)
    if inputs.dtype.itemsize < 4:
        refuse("Interpolation in 16 bits", "Use float32")
    return resampling.interpolation(taps_of, inputs, *rest)


def _pick(taps_of: Filter, inputs: Tensor, sides: list[int], *scales: float | None) -> Tensor:
    return _resize(taps_of, inputs, sides, False, *scales)


def _pick_backward(taps_of: Filter, grad: Tensor, sides: list[int], shape: list[int], *scales: float | None) -> Tensor:
    return resampling.interpolation_backward(taps_of, grad, sides, shape, False, *scales)


for _names, _filter in _FILTERS.items():
    for _name in _names.split():
        kernel(_name, Takes.ANYTHING)(partial(_resize, _filter))
        kernel(f"{_name}_backward")(partial(resampling.interpolation_backward, _filter))

for _count in (1, 2, 3):
    for _name, _filter in _NEAREST.items():
        kernel(f"{_name}{_count}d", Takes.ANYTHING)(partial(_pick, _filter))
        kernel(f"{_name}{_count}d_backward")(partial(_pick_backward, _filter))
    for _name, _source in _SOURCES.items():
        kernel(f"{_name}_pad{_count}d_backward")(partial(resampling.pad_backward, _source))

for _count in (2, 3):
    kernel(f"avg_pool{_count}d")(partial(resampling.average_pool, _count))
    kernel(f"avg_pool{_count}d_backward")(partial(resampling.average_pool_backward, _count))
    kernel(f"_adaptive_avg_pool{_count}d")(resampling.adaptive_average)
    kernel(f"_adaptive_avg_pool{_count}d_backward")(partial(resampling.adaptive_average_backward, _count))
    kernel(f"max_pool{_count}d_with_indices_backward adaptive_max_pool{_count}d_backward")(
        partial(indexing.max_pool_backward, _count)
    )
    kernel(f"grid_sampler_{_count}d")(grid_sample.forward)
    kernel(f"grid_sampler_{_count}d_backward")(grid_sample.backward)
