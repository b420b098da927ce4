"""The default subject: a four-legged animal of striped capsules, which can be posed and ray-traced."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from toolkit.experiments.nerf.cameras import Rays

Triple = tuple[float, float, float]


class Limb(NamedTuple):
    """At rest the animal faces +x, and z is up."""

    parent: int | None
    head: Triple
    tail: Triple
    radius: float
    colour: Triple
    swing: tuple[float, float]  # the usual reach, in radians, of its nod and of its sway


def _leg(parent: int, index: int, x: float, y: float, colour: Triple) -> list[Limb]:
    return [
        Limb(parent, (x, y, 0), (x, y, -0.4), 0.12, colour, (0.8, 0.3)),
        Limb(index, (x, y, -0.4), (x, y, -0.8), 0.09, (0.3, 0.22, 0.2), (0.8, 0)),
    ]


LIMBS = [
    Limb(None, (-0.1, 0, 0.1), (0.35, 0, 0.1), 0.22, (0.9, 0.55, 0.15), (0.15, 0.15)),
    Limb(0, (-0.1, 0, 0.1), (-0.55, 0, 0.1), 0.2, (0.9, 0.7, 0.2), (0.25, 0.35)),
    Limb(0, (0.4, 0, 0.2), (0.6, 0, 0.6), 0.11, (0.9, 0.55, 0.15), (0.5, 0.5)),
    Limb(2, (0.6, 0, 0.65), (0.9, 0, 0.6), 0.15, (0.85, 0.25, 0.2), (0.5, 0.6)),
    Limb(1, (-0.7, 0, 0.2), (-1.05, 0, 0.5), 0.08, (0.6, 0.25, 0.7), (0.7, 0.7)),
    *_leg(0, 5, 0.35, 0.2, (0.2, 0.7, 0.3)),
    *_leg(0, 7, 0.35, -0.2, (0.2, 0.4, 0.9)),
    *_leg(1, 9, -0.55, 0.2, (0.15, 0.7, 0.75)),
    *_leg(1, 11, -0.55, -0.2, (0.9, 0.35, 0.6)),
]
STRIPE_PERIOD = 0.3
STRIPE_DARKNESS = 0.35

# Not the default dtype, so that `precision` cannot change the pictures.
_HEADS = torch.tensor([limb.head for limb in LIMBS], dtype=torch.float64)
_SPANS = torch.tensor([limb.tail for limb in LIMBS], dtype=torch.float64) - _HEADS
_RADII = _HEADS.new_tensor([[limb.radius] for limb in LIMBS])
_LENGTHS: Tensor = _SPANS.norm(dim=-1, keepdim=True)


def bone_matrices(swings: Tensor) -> Tensor:
    """Bone-to-world matrices [limbs, 4, 4] for nods and sways [limbs, 2], as multiples of each limb's usual reach."""
    # As in Blender, a bone lies along its own y axis.
    rest = torch.eye(4, dtype=torch.float64).repeat(len(LIMBS), 1, 1)
    rest[:, :3, 0], rest[:, :3, 1], rest[:, :3, 3] = rest.new_tensor([0, 1, 0]), _SPANS / _LENGTHS, _HEADS
    rest[:, :3, 2] = torch.linalg.cross(rest[:, :3, 0], rest[:, :3, 1])
    nods, sways = (swings * rest.new_tensor([limb.swing for limb in LIMBS])).T
    spins = torch.zeros_like(rest)
    spins[:, 2, 1], spins[:, 1, 0] = nods, sways
    posed: Tensor = rest @ torch.linalg.matrix_exp(spins - spins.mT)
    for index, limb in enumerate(LIMBS):
        if limb.parent is not None:
            posed[index] = posed[limb.parent] @ rest[limb.parent].inverse() @ posed[index]
    return posed


def bone_tails(matrices: Tensor) -> Tensor:
    return matrices[..., :3, 3] + _LENGTHS * matrices[..., :3, 1]


def trace(rays: Rays, matrices: Tensor) -> Tensor:
    """The RGBA [rays, 4] that one camera's rays see. Colours are painted on, so no pose changes them."""
    camera, directions = rays.origins[0], functional.normalize(rays.directions, dim=-1)
    # Most rays miss even the ball around each limb, which is cheap to see.
    to_middles = (matrices[:, :3, 3] + bone_tails(matrices)) / 2 - camera
    tangents = (to_middles.square().sum(dim=-1, keepdim=True) - (_LENGTHS / 2 + _RADII).square()).sqrt()
    close = (to_middles @ directions.T > tangents).any(dim=0)
    rgba = directions.new_zeros(len(directions), 4)
    rgba[close] = _colours_seen(camera, directions[close], matrices)
    return rgba


def _colours_seen(camera: Tensor, directions: Tensor, matrices: Tensor) -> Tensor:
    # In each bone's own frame, as [limbs, 3, rays].
    to_bone = matrices[:, :3, :3].mT
    origins, directions = to_bone @ (camera - matrices[:, :3, 3])[..., None], to_bone @ directions.T

    tube = _first_hits(origins[:, ::2], directions[:, ::2])
    heights = origins[:, 1] + tube * directions[:, 1]
    tube = tube.where((heights > 0) & (heights < _LENGTHS), math.inf)
    from_tails = origins - functional.pad(_LENGTHS, (1, 1))[..., None]
    hits = tube.minimum(_first_hits(origins, directions)).minimum(_first_hits(from_tails, directions))

    distances, limbs = hits.min(dim=0)
    heights = origins[limbs, 1, 0] + distances * directions[limbs, 1, torch.arange(len(limbs))]
    shades = 1 - STRIPE_DARKNESS * torch.sin(math.pi * heights / STRIPE_PERIOD).square()
    colours = _HEADS.new_tensor([limb.colour for limb in LIMBS])[limbs] * shades[:, None]
    return functional.pad(colours, (0, 1), value=1).where(distances.isfinite()[:, None], 0)


def _first_hits(origins: Tensor, directions: Tensor) -> Tensor:
    """How far rays go to each limb's sphere about the origin (its circle, given two coordinates): [limbs, rays]."""
    speeds2, closing = directions.square().sum(dim=1), -(origins * directions).sum(dim=1)
    discriminants = closing.square() - speeds2 * (origins.square().sum(dim=1) - _RADII.square())
    return ((closing - discriminants.clamp(min=0).sqrt()) / speeds2).where(discriminants > 0, math.inf)
