"""An experiment on the CUDA kernels that do not repeat by default: convolutions, attention, embeddings, gathers."""

import torch
from torch import nn
from torch.nn import functional

import toolkit

WIDTH, CLASSES = 16, 5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, WIDTH, 3, stride=2)
        self.embedding = nn.Embedding(7, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, pictures, tokens):
        patches = self.convolution(pictures).flatten(2).transpose(1, 2)
        # Repeated indices make the gradient a sum, which CUDA would do with atomic adds.
        picked = patches.gather(1, tokens.unsqueeze(2).expand(-1, -1, WIDTH))
        sequence = self.norm(picked + self.embedding(tokens)).unsqueeze(1)
        attended = functional.scaled_dot_product_attention(sequence, sequence, sequence)
        return self.head(functional.dropout(attended, 0.1, self.training).mean((1, 2)))


def loss_fn(model, batch):
    pictures, tokens, labels = batch
    return functional.cross_entropy(model(pictures, tokens), labels)


def main(run: toolkit.Run):
    cfg = run.config
    samples = torch.utils.data.TensorDataset(
        torch.randn(36, 3, 9, 9), torch.randint(7, (36, 12)), torch.randint(CLASSES, (36,))
    )
    learner = run.learner("model", Net(), lambda params: torch.optim.AdamW(params, 1e-2), clip=1.0)
    data = run.loader(samples, cfg.batch_size, cfg.micro_batch_size)
    for _ in run.steps(cfg.steps):
        run.log(learner.update(loss_fn, next(data)))
