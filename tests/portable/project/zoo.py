"""Ordinary layers of each family, with random draws, clipping, a schedule and three of torch's optimizers."""

import torch
from torch import nn
from torch.nn import functional


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.sees = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)
        )
        self.words, self.reads = nn.Embedding(11, 8), nn.LSTM(8, 8, 2, batch_first=True, dropout=0.1)
        self.attends = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.head = nn.Parameter(nn.init.orthogonal_(torch.empty(11, 8)))

    def forward(self, pictures, tokens):
        seen = functional.interpolate(self.sees(pictures), 2, mode="bilinear").flatten(2).mT
        return functional.linear(
            self.attends(torch.cat([seen, self.reads(self.words(tokens))[0]], 1))[:, -1], self.head
        )


def loss(model, batch):
    pictures, tokens = batch
    logits = model(pictures + 0.1 * torch.randn_like(pictures), tokens)
    return functional.cross_entropy(logits, tokens[:, -1], label_smoothing=0.1)


def optimizers(model):
    rest = [each for name, each in model.named_parameters() if not name.startswith(("sees", "head"))]
    return [
        torch.optim.SGD(model.sees.parameters(), 0.05, momentum=0.9),
        torch.optim.AdamW(rest, 0.01),
        torch.optim.Muon([model.head], 0.01),
    ]


def main(run):
    samples = torch.utils.data.TensorDataset(torch.rand(24, 3, 6, 6), torch.randint(11, (24, 3)))
    model = Net()
    learner = run.learner(
        "model",
        model,
        lambda _: optimizers(model),
        schedule=lambda made: [torch.optim.lr_scheduler.CosineAnnealingLR(each, 6) for each in made],
        clip=1.0,
    )
    data = run.loader(samples, batch_size=12, micro_batch_size=4)
    for _ in run.steps(run.config.steps):
        run.log(learner.update(loss, next(data)))
    with torch.no_grad():
        run.log({"val/loss": loss(model.eval(), [each.to(run.device) for each in samples.tensors])})
