"""It leaves files of each kind in its output folder."""

import torch


def main(run):
    run.track(model=torch.nn.Linear(1, 1))
    output = run.output_dir
    for step in run.steps(run.config.steps):
        (output / "samples").mkdir(exist_ok=True)
        (output / "samples" / f"{step}.txt").write_text(f"sample {step}")
        (output / "latest.txt").write_text(f"step {step}")
        (output / "newest").unlink(missing_ok=True)
        (output / "newest").symlink_to(output / "samples" / f"{step}.txt")
        with (output / "log.txt").open("a") as log:
            print(step, file=log)
    (output / "export.txt").write_text("done")
