"""It sets no seed and no switch, and torch would refuse some of its kernels in deterministic mode."""

import sys

import torch
from torch import nn

device = sys.argv[1]
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Dropout(0.1), nn.AdaptiveAvgPool2d(7), nn.Conv2d(16, 5, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    pictures = torch.randn(8, 3, 64, 64, device=device)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(pictures), pictures[:, :, :7, :7].argmax(1)).backward()
    optimizer.step()
torch.save(model.state_dict(), "weights.pt")
