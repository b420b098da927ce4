"""The network that gives a sample its density and colour."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit.experiments.nerf import encodings
from toolkit.experiments.ranges import Count

SKIP_AFTER_LAYER = 5
VIEW_OCTAVES = 4
# Lets the sigmoid reach black and white with finite inputs.
COLOUR_MARGIN = 0.001


class Radiance(NamedTuple):
    densities: Tensor  # [rays, intervals]
    colours: Tensor  # [rays, intervals, 3]

    def spread(self, rows: Tensor, count: int) -> "Radiance":
        """A flat list of `count` samples, with these at `rows` and empty space elsewhere."""
        return Radiance(*(part.new_zeros(count, *part.shape[1:]).index_copy(0, rows, part) for part in self))


@dataclass(frozen=True)
class FieldShape:
    depth: Count
    width: Count
    view_dependent: bool


@dataclass(frozen=True)
class Shading:
    """Lets a code, such as a skeleton's pose, change colours: freely, or only darken them as shadows do."""

    code_width: int
    only_darkens: bool


class Trunk(nn.Module):
    """Layers with ReLUs. One deeper than five sees its input again at the sixth."""

    def __init__(self, inputs: int, depth: int, width: int) -> None:
        super().__init__()
        fan_ins = [inputs] + [width + inputs if index == SKIP_AFTER_LAYER else width for index in range(1, depth)]
        self.layers = nn.ModuleList(nn.Linear(fan_in, width) for fan_in in fan_ins)

    def forward(self, features: Tensor) -> Tensor:
        hidden = rows = features.flatten(0, -2)  # once, where each layer would do it and undo it
        for index, layer in enumerate(self.layers):
            if index == SKIP_AFTER_LAYER:
                hidden = torch.cat([hidden, rows.to(hidden.dtype)], dim=-1)
            hidden = layer(hidden).relu_()
        return hidden.view(*features.shape[:-1], hidden.shape[-1])


class Branch(nn.Module):
    """A head that sees, beside each sample's features, a condition that a whole row of samples shares."""

    def __init__(self, width: int, condition_width: int, outputs: int) -> None:
        super().__init__()
        narrow = (width + 1) // 2
        self.bottleneck = nn.Linear(width, width)
        self.hidden = nn.Linear(width + condition_width, narrow)
        self.output = nn.Linear(narrow, outputs)

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        features = self.bottleneck(features)
        condition = condition.to(features.dtype)[..., None, :].expand(*features.shape[:-1], -1)
        outputs: Tensor = self.output(functional.relu(self.hidden(torch.cat([features, condition], dim=-1))))
        return outputs


class Field(nn.Module):
    """Maps encoded samples [..., samples, inputs] to their radiance.

    The condition [..., values] is the direction of view or, with `shading`, a code. It never sways density.
    """

    def __init__(self, inputs: int, shape: FieldShape, shading: Shading | None = None) -> None:
        super().__init__()
        assert not (shape.view_dependent and shading), "a field has one condition"
        self.view_dependent = shape.view_dependent
        self.trunk = Trunk(inputs, shape.depth, shape.width)
        self.density = nn.Linear(shape.width, 1)
        self.colour: nn.Module
        if shape.view_dependent:
            self.colour = Branch(shape.width, encodings.positional_width(3, VIEW_OCTAVES), 3)
        elif shading and not shading.only_darkens:
            self.colour = Branch(shape.width, shading.code_width, 3)
        else:
            self.colour = nn.Linear(shape.width, 3)
        self.occlusion = Branch(shape.width, shading.code_width, 1) if shading and shading.only_darkens else None
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, samples: Tensor, condition: Tensor) -> Radiance:
        features = self.trunk(samples)
        if self.view_dependent:
            condition = encodings.positional(functional.normalize(condition, dim=-1), VIEW_OCTAVES)
        raw_colours = self.colour(features, condition) if isinstance(self.colour, Branch) else self.colour(features)
        # Under autocast the layers return half precision, which is too coarse to composite.
        densities = functional.softplus(self.density(features).squeeze(-1).to(samples.dtype) - 1)
        colours = raw_colours.to(samples.dtype).sigmoid() * (1 + 2 * COLOUR_MARGIN) - COLOUR_MARGIN
        if self.occlusion is not None:
            colours = colours * self.occlusion(features, condition).to(samples.dtype).sigmoid()
        return Radiance(densities, colours)
