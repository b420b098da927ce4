"""The network that gives a sample its density and colour."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit.experiments.nerf import encodings

SKIP_AFTER_LAYER = 5
VIEW_OCTAVES = 4
# Lets the sigmoid reach black and white with finite inputs.
COLOUR_MARGIN = 0.001


class Radiance(NamedTuple):
    densities: Tensor  # [rays, intervals]
    colours: Tensor  # [rays, intervals, 3]


@dataclass(frozen=True)
class FieldShape:
    depth: int
    width: int
    view_dependent: bool


class Trunk(nn.Module):
    """Layers with ReLUs. One deeper than five sees its input again at the sixth."""

    def __init__(self, inputs: int, depth: int, width: int) -> None:
        super().__init__()
        fan_ins = [inputs] + [width + inputs if index == SKIP_AFTER_LAYER else width for index in range(1, depth)]
        self.layers = nn.ModuleList(nn.Linear(fan_in, width) for fan_in in fan_ins)

    def forward(self, features: Tensor) -> Tensor:
        hidden = features
        for index, layer in enumerate(self.layers):
            if index == SKIP_AFTER_LAYER:
                hidden = torch.cat([hidden, features.to(hidden.dtype)], dim=-1)
            hidden = functional.relu(layer(hidden))
        return hidden


class ViewDependentColour(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        narrow = (width + 1) // 2
        self.bottleneck = nn.Linear(width, width)
        self.hidden = nn.Linear(width + encodings.positional_width(3, VIEW_OCTAVES), narrow)
        self.output = nn.Linear(narrow, 3)

    def forward(self, features: Tensor, directions: Tensor) -> Tensor:
        features = self.bottleneck(features)
        view = encodings.positional(functional.normalize(directions, dim=-1), VIEW_OCTAVES).to(features.dtype)
        joined = torch.cat([features, view[:, None, :].expand(-1, features.shape[1], -1)], dim=-1)
        colours: Tensor = self.output(functional.relu(self.hidden(joined)))
        return colours


class Field(nn.Module):
    """Maps encoded samples [rays, intervals, inputs], seen along directions [rays, 3], to their radiance."""

    def __init__(self, inputs: int, shape: FieldShape) -> None:
        super().__init__()
        self.view_dependent = shape.view_dependent
        self.trunk = Trunk(inputs, shape.depth, shape.width)
        self.density = nn.Linear(shape.width, 1)
        self.colour = ViewDependentColour(shape.width) if shape.view_dependent else nn.Linear(shape.width, 3)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, samples: Tensor, directions: Tensor) -> Radiance:
        features = self.trunk(samples)
        raw_colours = self.colour(features, directions) if self.view_dependent else self.colour(features)
        # Under autocast the layers return half precision, which is too coarse to composite.
        densities = functional.softplus(self.density(features).squeeze(-1).to(samples.dtype) - 1)
        colours = raw_colours.to(samples.dtype).sigmoid() * (1 + 2 * COLOUR_MARGIN) - COLOUR_MARGIN
        return Radiance(densities, colours)
