"""The experiment that `toolkit doctor` launches, on the devices that a run would use."""

from importlib import import_module
from typing import Any


def main(run: Any) -> dict[str, str | None]:
    """A failure of the ranks' exchanges ends the run. That of a product is its result."""
    # Here and not above, since only a rank may import torch.
    torch: Any = import_module("torch")
    import_module("toolkit.parallel.rehearsal").rehearse(run._context.world, with_sums=True)
    learner = run.learner("model", torch.nn.Linear(8, 8), lambda parameters: torch.optim.SGD(parameters, 0.1))
    for _ in run.steps(1):
        learner.update(lambda model, inputs: model(inputs).square().mean(), list(torch.randn(16, 2, 8, device="cpu")))
    try:
        # From 2.13 on, torch has Triton compile this product, even in a program that compiles nothing.
        torch.bmm(torch.ones(2, 8, 1, device=run.device), torch.ones(2, 1, 8, device=run.device)).sum().item()
    except Exception as error:
        return {"product": f"{type(error).__name__}: {error}".strip().splitlines()[0].rstrip(".")}
    return {"product": None}
