"""A mip-NeRF driven by a skeleton's pose (TAVA, Li et al. 2022), trained on a folder in TAVA's animal format."""

from toolkit.experiments.mipnerf_pose.experiment import main

__all__ = ["main"]
