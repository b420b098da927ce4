"""Whether MKL's vector functions have looked at the processor, before and after the switches."""

import ctypes
import sys
from pathlib import Path

import torch

from toolkit.arithmetic.determinism import set_switches

library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
detect = ctypes.cast(getattr(library, "mkl_vml_serv_cpu_detect", None), ctypes.c_void_p).value
# Its first instruction loads the answer, which is -1 until the first call: mov OFFSET(%rip), %eax.
if not detect or ctypes.string_at(detect, 2) != b"\x8b\x05":
    sys.exit(print("unknown"))
answer = ctypes.c_int.from_address(detect + 6 + ctypes.c_int.from_address(detect + 2).value)
before = answer.value != -1
torch.set_num_threads(2)
set_switches(kernels=False, tf32=False, cudnn_benchmark=False)
print(before, answer.value != -1)
