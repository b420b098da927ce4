import numpy as np
import torch


def main(run):
    config = run.config
    run.track(kept={"number": config.number, "tensor": torch.tensor(config.tensor), "array": np.full(2, config.array)})
    for _ in run.steps(1):
        pass
