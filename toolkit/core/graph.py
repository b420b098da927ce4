"""What a backward pass will do, read from autograd's graph."""

from torch import Tensor
from torch.autograd.function import BackwardCFunction


def leaves_of(loss: Tensor) -> tuple[set[int], bool]:
    """The ids of the tensors that the backward pass will reach, and whether it starts further backward passes."""
    seen, waiting = {loss.grad_fn}, [loss.grad_fn]
    while waiting:
        for node, _ in getattr(waiting.pop(), "next_functions", ()):
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    is_reentrant = any(isinstance(node, BackwardCFunction) and "Checkpoint" in type(node).__name__ for node in seen)
    return {id(getattr(node, "variable", loss)) for node in seen}, is_reentrant
