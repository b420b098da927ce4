import torch

from toolkit.arithmetic.portable.install import portable_arithmetic
from toolkit.arithmetic.portable.probe import require_stored_hashes

with portable_arithmetic(torch.device("cuda")):
    require_stored_hashes(torch.device("cpu"))
