"""What a launcher learns of the cards without importing torch."""

import os
from functools import cache

from simulated import CARDS

NAME = "Simulated card"


def visible_cards():
    """Their numbers within the machine."""
    present = list(range(int(os.environ.get(CARDS, 1))))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if chosen is None else [int(each) for each in chosen.split(",") if each and int(each) in present]


@cache
def install():
    from toolkit.record.provenance import hardware, libraries
    from toolkit.system import linux

    # A run must take this folder for a library, as it does torch, and not for the user's code.
    libraries._REQUIRED += (__package__,)
    libraries.library_folders.cache_clear()
    build = hardware.torch_build
    hardware.torch_build = lambda: build() | {"cuda": "0.0"}
    hardware.gpus = lambda: [NAME] * len(visible_cards())
    linux.driver_cuda_version = lambda: (0, 0)
