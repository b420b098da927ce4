"""Make the CPU's kernels refuse as CUDA's do, so that the stand-ins can be tried without a GPU."""

import contextlib
import warnings

import torch

from toolkit.arithmetic.kernels import catalogue, dispatch

# The others are refused whatever their arguments.
_WHEN = {
    "nll_loss2d_forward": lambda *args, **kwargs: args[3] != 0,
    "bincount": lambda *args, **kwargs: len(args) > 1 and args[1] is not None,
    "cumsum": lambda values, *args, dtype=None, **kwargs: (dtype or values.dtype).is_floating_point,
    "scatter_reduce": lambda *args, **kwargs: args[4] == "prod",
    "_embedding_bag_dense_backward": lambda *args, **kwargs: args[7] == 2,
}
_on_the_host = []


@contextlib.contextmanager
def refusing(note=lambda name: None, key="CPU"):
    """In strict mode, every operation in the catalogue for CUDA is refused on `key`, and has its stand-in."""
    stand_ins = catalogue.unchecked_on_cuda() | catalogue.refused_on_cuda()
    del stand_ins["cudnn_grid_sampler_backward"]
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in stand_ins:
            op = dispatch.operation(name)
            library.impl(op, _refuser(name, torch.library.get_kernel(op, key), note), key, with_keyset=True)
    dispatch.install(key, {name: _as_host(each) if "scatter" in name else each for name, each in stand_ins.items()})
    installed = dispatch._libraries.pop()
    try:
        yield
    finally:
        installed._destroy()
        library._destroy()


def _refuser(name, original, note):
    when = _WHEN.get(name.partition(".")[0].rstrip("_"), lambda *args, **kwargs: True)

    def kernel(keys, *args, **kwargs):
        if dispatch.is_strict() and not _on_the_host and when(*args, **kwargs):
            note(name)
            raise RuntimeError(f"{name} does not have a deterministic implementation, but you set ...")
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _as_host(stand_in):
    """Here the CPU is both the device that refuses and the host that does not."""

    def call(*args, **kwargs):
        _on_the_host.append(stand_in)
        try:
            return stand_in(*args, **kwargs)
        finally:
            _on_the_host.pop()

    return call
