"""One convolution, made again with room for its result and none for a workspace."""

import torch
from torch.nn import functional

SLACK = 2**22


def main(run):
    card = torch.get_device_module(run.device.type)
    # In half precision cuDNN's first choice turns these to channels-last, in a workspace.
    shape, dtype = ((32, 64, 128, 128), torch.half) if run.device.type == "cuda" else ((4, 8, 64, 64), torch.float)
    pictures = torch.randn(shape, dtype=dtype, device=run.device)
    weight = torch.randn(shape[1], shape[1], 3, 3, dtype=dtype, device=run.device)
    for step in run.steps(2):
        if step == 1:
            roomy = functional.conv2d(pictures, weight, padding=1).cpu()
            continue
        card.empty_cache()
        allowed = card.memory_reserved() + pictures.nbytes + SLACK
        card.set_per_process_memory_fraction(allowed / card.get_device_properties(run.device).total_memory)
        crowded = functional.conv2d(pictures, weight, padding=1).cpu()
        card.set_per_process_memory_fraction(1.0)
        print("the same bits" if torch.equal(crowded, roomy) else "other bits")
