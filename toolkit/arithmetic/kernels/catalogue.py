"""Which stand-in serves which of torch's operations.

A variant that only calls a listed one, as `put` calls `put_`, needs no entry.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import grid_sample, indexing, losses, resampling, statistics
from .dispatch import StandIn, operation
from .host import on_the_host


def refused_on_cpus() -> dict[str, StandIn]:
    unpooling = "max_unpool2d max_unpool2d.out max_unpool3d max_unpool3d.out"
    return _by_name({unpooling: indexing.max_unpool, "put_": indexing.put})


def refused_on_cuda() -> dict[str, StandIn]:
    """By some release of torch, and some only for certain arguments."""
    backward_passes: dict[str, StandIn] = {
        "upsample_linear1d_backward": partial(resampling.interpolation_backward, resampling.linear),
        "upsample_bilinear2d_backward": partial(resampling.interpolation_backward, resampling.linear),
        "upsample_trilinear3d_backward": partial(resampling.interpolation_backward, resampling.linear),
        "upsample_bicubic2d_backward": partial(resampling.interpolation_backward, resampling.cubic),
        "_upsample_bilinear2d_aa_backward": partial(resampling.interpolation_backward, resampling.smoothed_linear),
        "_upsample_bicubic2d_aa_backward": partial(resampling.interpolation_backward, resampling.smoothed_cubic),
        "avg_pool3d_backward": partial(resampling.average_pool_backward, 3),
        **{f"reflection_pad{n}d_backward": partial(resampling.pad_backward, resampling.reflected) for n in (1, 2, 3)},
        **{f"replication_pad{n}d_backward": partial(resampling.pad_backward, resampling.replicated) for n in (1, 2, 3)},
        "adaptive_max_pool2d_backward": partial(indexing.max_pool_backward, 2),
        **{f"fractional_max_pool{n}d_backward": partial(indexing.max_pool_backward, n) for n in (2, 3)},
        "max_pool3d_with_indices_backward": partial(indexing.max_pool_backward, 3),
    }
    adaptive = {f"_adaptive_avg_pool{n}d_backward": partial(resampling.adaptive_average_backward, n) for n in (2, 3)}
    variants: dict[str, StandIn] = {
        "grid_sampler_2d_backward grid_sampler_3d_backward": grid_sample.backward,
        "adaptive_avg_pool3d_backward.grad_input": adaptive["_adaptive_avg_pool3d_backward"],
        "nll_loss2d_forward nll_loss2d_forward.output": losses.pixel_nll,
        "_ctc_loss_backward": losses.ctc_backward,
        "_embedding_bag_dense_backward": indexing.max_embedding_bag_backward,
        "index_reduce index_reduce_ index_reduce.out": indexing.index_reduce,
        "cumsum cumsum_ cumsum.out": statistics.cumsum,
        "histc histc.out": statistics.histc,
        "bincount": statistics.bincount,
        "median.dim_values": statistics.median,
        "nanmedian.dim_values": statistics.nanmedian,
        "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out": on_the_host("scatter_reduce.two"),
        "scatter.reduce scatter_.reduce scatter.reduce_out": on_the_host("scatter.reduce"),
    }
    return {
        **refused_on_cpus(),
        **{name: _with_torchs_strides(name, each) for name, each in (backward_passes | adaptive).items()},
        **{f"{name}.grad_input": each for name, each in backward_passes.items()},
        **_by_name(variants),
    }


def unchecked_on_cuda() -> dict[str, StandIn]:
    """These do not repeat either, but not every release of torch refuses them."""
    pooling, unpool = "adaptive_max_pool3d_backward", partial(indexing.max_pool_backward, 3)
    padding, unpad = "reflection_pad2d_backward", partial(resampling.pad_backward, resampling.reflected)
    return {
        padding: _where_it_crops(_with_torchs_strides(padding, unpad)),
        f"{padding}.grad_input": _where_it_crops(unpad),
        "cudnn_grid_sampler_backward": grid_sample.cudnn_backward,  # reached by `align_corners=True`
        pooling: _with_torchs_strides(pooling, unpool),
        f"{pooling}.grad_input": unpool,
    }


def _where_it_crops(stand_in: StandIn) -> StandIn:
    """With a negative pad, torch's deterministic kernel reads past the end of the gradient."""
    return lambda grad, inputs, pads: stand_in(grad, inputs, pads) if min(pads) < 0 else NotImplemented


def _by_name(variants: dict[str, StandIn]) -> dict[str, StandIn]:
    return {name: each for names, each in variants.items() for name in names.split()}


def _with_torchs_strides(name: str, stand_in: StandIn) -> StandIn:
    """Compiled code counts on them, and a channels-last model stays so."""

    def laid_out(*args: Any) -> Tensor:
        result: Tensor = stand_in(*args)
        if all(each.is_contiguous() for each in args if isinstance(each, Tensor)):
            return result.contiguous()
        try:
            planned = operation(name)(*(each.to("meta") if isinstance(each, Tensor) else each for each in args))
        except NotImplementedError:  # then nothing can count on them
            return result.contiguous()
        return torch.empty_like(planned, device=result.device).copy_(result)

    return laid_out
