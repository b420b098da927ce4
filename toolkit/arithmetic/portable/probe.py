"""Run the samples, and compare their bits with the stored ones.

`python -m toolkit.arithmetic.portable.probe` prints the hashes, in the form of hashes.json.
"""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.arithmetic.portable.samples import CALCULATIONS, DRAWS, Sample
from toolkit.errors import ToolkitError

STORED = Path(__file__).with_name("hashes.json")


class Inputs:
    """The `t` of a sample. Its numbers are float32 ones in any dtype, and follow from the seed alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32, seed: int = 0) -> None:
        self._device, self._dtype, self._seed = device, dtype, seed
        self.made: list[Tensor] = []

    def __call__(self, *shape: int) -> Tensor:
        stream = hashlib.shake_128(f"{self._seed} {len(self.made)}".encode()).digest(4 * int(np.prod(shape)))
        numbers = np.frombuffer(stream, "<i4").astype(np.float32) * np.float32(2**-30)
        self.made.append(torch.from_numpy(numbers.reshape(shape)).to(self._device, self._dtype).requires_grad_())
        return self.made[-1]


def results_of(sample: Sample, t: Inputs) -> list[Tensor]:
    """Its outputs, and then the gradients of its inputs."""
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        outputs, inputs = _tensors(sample(t)), list(t.made)
        # With a term of its own, an input's gradient shows in which order torch adds the others.
        tracked = [each for each in outputs + inputs if each.requires_grad]
        pulls = [t(*each.shape).detach().to(each.dtype) for each in tracked]
        gradients = torch.autograd.grad(tracked, inputs, pulls) if inputs else ()
    return [each.detach().cpu() for each in (*outputs, *gradients)]


def hashes(device: torch.device) -> dict[str, str]:
    """Under `portable_arithmetic`. The generator is left as it was."""
    found, state = {}, torch.default_generator.get_state()
    for name, sample in (CALCULATIONS | DRAWS).items():
        torch.default_generator.manual_seed(0)
        results = results_of(sample, Inputs(device))
        found[name] = hashlib.sha256(b"".join(each.numpy().tobytes() for each in results)).hexdigest()[:12]
    torch.default_generator.set_state(state)
    return found


def require_stored_hashes(device: torch.device) -> None:
    stored = json.loads(STORED.read_text())
    if differing := [name for name, found in hashes(device).items() if found != stored.get(name)]:
        raise ToolkitError(
            f"arithmetic=portable does not hold with torch {torch.__version__} on this {device.type} device: "
            f"{', '.join(differing)} gave other bits than toolkit has stored. Upgrade toolkit, or use a version of "
            "torch that docs/how-it-works/status.md lists."
        )


def _tensors(values: Any) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else [tensor for each in values for tensor in _tensors(each)]


if __name__ == "__main__":
    from toolkit.arithmetic.portable.install import portable_arithmetic

    with portable_arithmetic(cpu := torch.device("cpu")):
        print(json.dumps(hashes(cpu), indent=0))
