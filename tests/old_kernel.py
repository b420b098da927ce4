"""Make system calls fail, as a container's seccomp profile or an old kernel does."""

import ctypes
import errno
import struct
from dataclasses import dataclass


@dataclass
class Without:
    """A `preexec_fn`, which holds for the process and all that it starts."""

    calls: list[int]

    def __call__(self):
        code = struct.pack("HBBI", 0x20, 0, 0, 0)
        for call in self.calls:
            code += struct.pack("HBBI", 0x15, 0, 1, call) + struct.pack("HBBI", 6, 0, 0, 0x50000 | errno.ENOSYS)
        program = ctypes.create_string_buffer(code := code + struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(code) // 8, ctypes.addressof(program))) == 0
