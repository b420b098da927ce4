"""What a rank's switches do to the dispatcher's table for CUDA."""

import json
import re

import torch

from toolkit.arithmetic.determinism import set_switches
from toolkit.arithmetic.kernels.catalogue import refused_on_cuda, unchecked_on_cuda
from toolkit.arithmetic.kernels.dispatch import left_out, operation


def cuda_kernels():
    """Where each was registered."""
    names = refused_on_cuda() | unchecked_on_cuda()
    tables = {name: torch._C._dispatch_dump_table(operation(name).name()) for name in names}
    return {name: re.search("^CUDA: (.*)", table, re.MULTILINE)[1] for name, table in tables.items()}


def reaches_a_stand_in():
    """torch's own kernel for CUDA would refuse the host's tensors."""
    volume = torch.randn(1, 2, 4, 4, 4)
    pooled, indices = torch.nn.functional.adaptive_max_pool3d(volume, 2, return_indices=True)
    backward, cuda = operation("adaptive_max_pool3d_backward"), torch.DispatchKeySet(torch.DispatchKey.CUDA)
    return torch.equal(backward.redispatch(cuda, pooled, volume, indices), backward(pooled, volume, indices))


before = cuda_kernels()
set_switches(kernels=True, tf32=False, cudnn_benchmark=False)
after = cuda_kernels()
found = {
    "replaced": sum(before[name] != after[name] for name in before),
    "still_torchs": [name for name in before if before[name] == after[name]],
    "left_out": {name: str(error) for name, error in left_out.items()},
    "reaches_a_stand_in": reaches_a_stand_in(),
    "started_cuda": torch.cuda.is_initialized(),
}
print(json.dumps(found))
