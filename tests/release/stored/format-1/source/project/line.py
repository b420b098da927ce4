import torch


def loss_fn(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def main(run):
    learner = run.learner("model", torch.nn.Linear(2, 1), lambda params: torch.optim.AdamW(params, run.config.lr))
    data = run.loader(torch.randn(32, 2), batch_size=8, micro_batch_size=4)
    for _ in run.steps(run.config.steps):
        run.log(learner.update(loss_fn, next(data)))
    return {"bias": learner.model.bias.item()}
