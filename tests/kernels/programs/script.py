from pathlib import Path

import torch
from torch.nn import functional

pooled = functional.max_pool1d(torch.arange(4.0).view(1, 4), 2, return_indices=True)
Path("unpooled.txt").write_text(str(functional.max_unpool1d(*pooled, 2).flatten().tolist()))
