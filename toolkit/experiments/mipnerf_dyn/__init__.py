"""A mip-NeRF of a moving scene, trained on a NeRF-synthetic, D-NeRF, instant-ngp or nerfstudio folder."""

from toolkit.experiments.mipnerf_dyn.experiment import main

__all__ = ["main"]
