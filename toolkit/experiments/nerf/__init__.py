"""The parts of mip-NeRF (Barron et al. 2021) that do not depend on what drives a scene's motion.

Everything here is deterministic on CUDA, and geometry keeps its input's precision under autocast.
"""
