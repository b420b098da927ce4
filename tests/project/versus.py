"""Train two learners on any backend, in step with the same training written in plain PyTorch."""

import copy

import torch
from torch import nn


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.project, self.head = nn.Embedding(3001, 7), nn.Linear(3, 7), nn.Linear(7, 1)
        self.gain, self.unused = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(5))

    def forward(self, ids, *, features, extra):
        # 2999 does not survive a cast to half precision.
        assert (ids.dtype, features.dtype, extra["mask"].dtype) == (torch.int64, torch.float32, torch.bool)
        assert ids[0, 0] == 2999
        hidden = self.project(features)
        self.computed_in = str(hidden.dtype)
        return self.gain * self.head(torch.tanh(self.embedding(ids) + hidden))


def optimizer_of(model):
    if not isinstance(model, Writer):  # Adam would hide a gradient of the wrong scale
        return torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9)
    matrices, others = ([each for each in model.parameters() if (each.dim() == 2) == flag] for flag in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "lr": 3e-3}], 1e-2, eps=1e-4, weight_decay=0.1)


def main(run):
    lengths = torch.tensor([1, 1, 12, 9, 0, 0, 2, 7, 12, 12, 1, 3, 5, 1])
    ids = torch.randint(10, (14, 12)).index_fill(1, torch.tensor(0), 2999)
    dataset = torch.utils.data.TensorDataset(ids, torch.randn(14, 12, 3), torch.arange(12) < lengths[:, None])
    ours = {"writer": Writer(), "critic": nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1))}
    plain = {name: copy.deepcopy(model).to(run.device) for name, model in ours.items()}
    clips = {"writer": 0.05, "critic": None}
    learners = {
        name: run.learner(name, ours[name], lambda _, m=ours[name]: optimizer_of(m), clip=clips[name]) for name in ours
    }
    optimizers = {name: optimizer_of(model) for name, model in plain.items()}
    data = run.loader(dataset, 14, 2, shuffle=False)

    def loss(name, models, batch):
        ids, features, mask = batch
        written = models["writer"](ids, features=features, extra={"mask": mask})
        score = models["critic"](written if name == "writer" else written.detach()).float().squeeze(-1)
        return (score - (features.sum(-1) if name == "writer" else ids.float().clamp_max(3)))[mask].square().mean()

    for _ in run.steps(run.config.steps):
        for name, learner in learners.items():
            run.log(
                learner.update(lambda _, b, n=name: loss(n, ours, b), next(data), lambda b: b[2].sum()),
                prefix=f"{name}/",
            )
            optimizers[name].zero_grad()
            loss(name, plain, [each.to(run.device) for each in dataset.tensors]).backward()
            if clips[name]:
                run.log(plain_grad_norm=nn.utils.clip_grad_norm_(plain[name].parameters(), clips[name]))
            optimizers[name].step()
        # A parameter that is spread over the ranks is of another class, until it is used.
        held = sum(each.numel() for each in ours["writer"].parameters() if type(each) is nn.Parameter)
        moments = [state["exp_avg"].numel() for state in learners["writer"].optimizer.state.values()]
        # The first rank's, since one without a micro-batch has computed nothing.
        (computed_in,) = run.map(lambda _: ours["writer"].computed_in, [0])
        run.log(weights_held=held, moments_held=sum(moments), computed_in=computed_in)
        with torch.no_grad(), run.whole_weights():
            for models in (ours, plain):
                models["critic"][0].weight.clamp_(-0.5, 0.5)
    pairs = [pair for name in ours for pair in zip(ours[name].parameters(), plain[name].parameters(), strict=True)]
    run.log(gap=max((a - b).abs().max().item() for a, b in pairs))
