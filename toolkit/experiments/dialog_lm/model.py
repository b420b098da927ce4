"""A causal transformer with rotary positions, and a learned embedding of each token's turn."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit import ToolkitError
from toolkit.experiments.dialog_lm.tokenizer import END_OF_TURN
from toolkit.experiments.ranges import Count, Share


@dataclass(frozen=True)
class ModelShape:
    depth: Count
    width: Count
    heads: Count
    context: Count
    turns: Count
    dropout: Share

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise ToolkitError(
                f"'model.width' is {self.width}, but must be a multiple of twice model.heads ({self.heads}). "
                "Change one of them."
            )


class DialogueModel(nn.Module):
    def __init__(self, vocabulary: int, shape: ModelShape) -> None:
        super().__init__()
        self.shape = shape
        self.tokens, self.turns = nn.Embedding(vocabulary, shape.width), nn.Embedding(shape.turns, shape.width)
        self.dropout = nn.Dropout(shape.dropout)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=(3 * shape.width) ** -0.5)

    def forward(self, tokens: Tensor, wanted: Tensor) -> Tensor:
        """The next token's logits at each position where `wanted` is true, one row for each."""
        # The mark that ends a turn predicts the next turn's first token, so it counts as part of that one.
        turns = (tokens == END_OF_TURN).cumsum(1).clamp(max=self.shape.turns - 1)
        hidden = self.dropout(self.tokens(tokens) + self.turns(turns))
        pairs = self.shape.width // self.shape.heads // 2
        rates = 10_000 ** -(torch.arange(pairs, device=tokens.device) / pairs)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * rates
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            hidden = block(hidden, cos, sin)
        logits: Tensor = self.head(self.norm(hidden[wanted]))
        return logits


class Block(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.after_attention = nn.Sequential(nn.Linear(width, width, bias=False), nn.Dropout(shape.dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
            nn.Dropout(shape.dropout),
        )

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = self.before_attention(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.after_attention(mixed.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.mlp(hidden)
        return output


def _rotate(features: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y = features.chunk(2, dim=-1)
    return torch.cat([x * cos - y * sin, x * sin + y * cos], dim=-1).to(features.dtype)
