"""Put the portable kernels into torch's dispatcher, for every thread, and take them out again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from toolkit.arithmetic.kernels.dispatch import override
from toolkit.arithmetic.portable import (  # noqa: F401 (each enters its kernels in the table)
    activations,
    convolution,
    elementary,
    functions,
    layers,
    linalg,
    losses,
    normalization,
    optimizers,
    ordering,
    products,
    random,
    recurrent,
    resampling,
    scattering,
    sums,
)
from toolkit.arithmetic.portable.calls import serving
from toolkit.arithmetic.portable.plain import PLAIN, PLAIN_NAMESPACES, PLAIN_ON_CPUS
from toolkit.arithmetic.portable.table import KERNELS, Kernel, Takes
from toolkit.system import operators

_ABOVE_AUTOGRAD = "CompositeImplicitAutograd"


class _Installation:
    def __init__(self, device: torch.device) -> None:
        # The device first, since it may borrow the CPU's loops.
        self._keys = dict.fromkeys([operators.dispatch_key(device), "CPU"])
        self._libraries: dict[str, torch.library.Library] = {}
        self._covered: set[tuple[str, str]] = set()

    def cover_all(self) -> None:
        for name in operators.with_kernels(_ABOVE_AUTOGRAD):
            if (kernel := kernel_for(name)) and kernel.takes is Takes.GRAPH:
                self._serve(name, _ABOVE_AUTOGRAD, "CPU", kernel)
        for_any_device = set().union(*map(operators.with_kernels, operators.FOR_ANY_DEVICE))
        for key in self._keys:
            own = operators.with_kernels("CPU") | operators.with_kernels(key)
            # An overload without a kernel of its own only calls another.
            families = set(map(_family, own))
            for name in own | {each for each in for_any_device if _family(each) not in families}:
                is_plain = _is_plain(name) or (key == "CPU" and _family(name) in PLAIN_ON_CPUS)
                if is_plain or not operators.has_kernel(name, key):
                    continue
                if not name.startswith("aten::_foreach_"):
                    self._serve(name, key, key, kernel := kernel_for(name))
                    if kernel and kernel.takes is Takes.GRAPH:  # in place of torch's formula for the gradient
                        self._serve(name, f"Autograd{key}", "AutogradCPU", kernel)
                elif name in own and key != "CPU":  # the CPU's is a loop over portable operations
                    self._put(name, key, torch.library.get_kernel(name, "CPU").call_boxed)
            # No operation on sparse tensors is portable, so none may be made.
            self._serve("aten::_sparse_coo_tensor_with_dims_and_tensors", f"Sparse{key}", "SparseCPU", None)

    def cover_latecomer(self, name: str) -> None:
        """An operator of a library that was imported later, such as torchvision's."""
        for key in self._keys:
            if not name.startswith("aten::") and not _is_plain(name) and operators.has_kernel(name, key):
                self._serve(name, key, key, None)

    def remove(self) -> None:
        for library in self._libraries.values():
            operators.remove_kernels(library)

    def _serve(self, name: str, key: str, original_key: str, kernel: Kernel | None) -> None:
        if (name, key) not in self._covered:
            self._put(name, key, serving(name, torch.library.get_kernel(name, original_key), kernel))

    def _put(self, name: str, key: str, function: Any) -> None:
        namespace = name.partition("::")[0]
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        override(self._libraries[namespace], name, key, function)
        self._covered.add((name, key))


def kernel_for(name: str) -> Kernel | None:
    names = (each.removeprefix("aten::") for each in (f"{name}.default", name, name.partition(".")[0], _family(name)))
    return next((KERNELS[each] for each in names if each in KERNELS), None)


def _family(name: str) -> str:
    """Without its overload, and without the mark of the form that works in place."""
    packet = name.partition(".")[0]
    return packet if packet.endswith("__") else packet.removesuffix("_")


def _is_plain(name: str) -> bool:
    namespace, _, family = _family(name).partition("::")
    # The copying form of a view is as plain as the view.
    return namespace in PLAIN_NAMESPACES or (
        namespace == "aten" and bool({family, family.removesuffix("_copy")} & PLAIN)
    )


@contextmanager
def portable_arithmetic(device: torch.device) -> Iterator[None]:
    """On the CPU and on `device`. It counts on torch's deterministic mode, which orders writes to one place."""
    installation = _Installation(device)
    choices = [
        # With these off, torch puts its layers together in one way for all devices.
        (torch.backends.cudnn, "enabled", False),
        (torch.backends.mkldnn, "enabled", False),
        (torch.backends.opt_einsum, "enabled", False),
        *operators.choices_by_device(random.truncated_normal),
        operators.before_first_use(installation.cover_latecomer),
    ]
    with ExitStack() as undoing:
        for owner, name, value in choices:
            undoing.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        undoing.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Compiled code would fuse operations, and never reach the dispatcher.
        undoing.enter_context(torch.compiler.set_stance("force_eager"))
        undoing.callback(installation.remove)
        installation.cover_all()
        yield
