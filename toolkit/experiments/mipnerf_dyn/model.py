"""A static radiance field, seen through a warp that depends on time (D-NeRF, Pumarola et al. 2021)."""

from dataclasses import dataclass

from torch import Tensor, nn

from toolkit.experiments.mipnerf_dyn.warp import Warp, WarpShape
from toolkit.experiments.nerf import encodings
from toolkit.experiments.nerf.cameras import Rays
from toolkit.experiments.nerf.cones import Gaussians
from toolkit.experiments.nerf.field import Field, FieldShape, Radiance
from toolkit.experiments.nerf.renderer import Rendering, render
from toolkit.experiments.ranges import Count


@dataclass(frozen=True)
class ModelShape:
    intervals: Count
    octaves: encodings.SomeOctaves
    field: FieldShape
    warp_net: WarpShape
    warp: bool
    train_coarse: bool = True


class DynamicMipNerf(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.shape = shape
        # The field is made first, so that it starts from the same weights with and without a warp.
        self.field = Field(encodings.integrated_width(shape.octaves), shape.field)
        self.warp = Warp(shape.warp_net) if shape.warp else None

    def forward(self, rays: Rays, times: Tensor, background: Tensor, *, jitter: bool) -> Rendering:
        """Render `rays`, at one time [1, 1] or each at its own [rays, 1]."""

        def radiance_at(gaussians: Gaussians) -> Radiance:
            if self.warp is not None:
                # Variances are carried over unchanged, which is exact only where the warp is a translation.
                gaussians = gaussians._replace(means=self.warp(gaussians.means, times))
            radiance: Radiance = self.field(encodings.integrated(gaussians, self.shape.octaves), rays.directions)
            return radiance

        shape = self.shape
        return render(radiance_at, rays, background, shape.intervals, jitter=jitter, train_coarse=shape.train_coarse)
