"""With this folder on PYTHONPATH, ranks and probes meet a Python and a torch that lack some private names."""

import sys

if {"toolkit.launcher.parent", "toolkit.commands.doctor_interfaces"} & {*sys.orig_argv}:
    import ctypes
    import dis

    import torch._dynamo
    from torch.utils.data import dataloader

    usual_frame = sys._getframe

    def frame_but_not_for_toolkit(depth=0):
        """The libraries would know its new name."""
        if usual_frame(1).f_globals.get("__name__", "").startswith("toolkit."):
            raise AttributeError("module 'sys' has no attribute '_getframe'")
        return usual_frame(depth + 1)

    def gone(thing):
        raise AttributeError("it has been renamed")

    workers = dataloader._MultiProcessingDataLoaderIter
    workers.__del__ = workers._shutdown_workers
    del workers._shutdown_workers
    sys._getframe = frame_but_not_for_toolkit
    ctypes.pythonapi = ctypes.PyDLL("libm.so.6")
    del dis.hasjrel, ctypes.c_uint32
    del torch._foreach_copy_, torch._foreach_add_, torch._utils._flatten_dense_tensors, torch._C._storage_Use_Count
    del torch._C._current_autograd_node, torch._dynamo.convert_frame._compile
    torch.Tensor._version = property(gone)
    del torch.library.get_kernel
