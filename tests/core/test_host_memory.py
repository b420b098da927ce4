import ctypes
import subprocess
import sys

import pytest

PROGRAM = """
import psutil
from toolkit.system.host_memory import HeapCeiling, tune_for_steps

def megabytes_kept(allowance):
    blocks = [b"x" * 2**22 for _ in range(50)]
    last = blocks[-1]  # so the others are gaps, and not the heap's end
    del blocks
    ceiling.enforce(allowance)
    return (psutil.Process().memory_info().rss - bare) >> 20

tune_for_steps(False, [])
(ceiling := HeapCeiling()).enforce(0)
bare = psutil.Process().memory_info().rss
print(megabytes_kept(2**29), megabytes_kept(2**27))
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "malloc_trim"), reason="needs glibc")
def test_freed_memory_is_kept_within_the_allowance_and_returned_beyond_it():
    within, beyond = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert beyond < 50 < 150 < within
