"""The seconds that each command and feature takes, at a usual size and at ten times that."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from starting import HERE
from storing import can_run, new_url

SCRIPT = """\
import pathlib, sys
total = sum(len(path.read_bytes()) for path in pathlib.Path("samples").iterdir())
pathlib.Path("total.txt").write_text(str(total))
"""


def in_a_notebook(project, numbers):
    """The time of the cell that launches."""
    import nbclient
    import nbformat

    cells = [
        f"import time, toolkit, torch, programs\npoints = torch.randn({numbers} // 8, 8)",
        "def main(run):\n    programs.train(run, torch.nn.Linear(8, 1), 10, run.loader(points, 8, 4))",
        "began = time.perf_counter()\ntoolkit.launch(main, {'nproc': 1})",
        "print(time.perf_counter() - began)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=project)
    return float(notebook.cells[-1].outputs[0].text)


def timings(project, scale):
    """Yields each name and its seconds. The names give the usual size."""

    def timed(line, input=None, code=0):
        began = time.perf_counter()
        command = [sys.executable, "-m", "toolkit", *line.split()]
        done = subprocess.run(command, cwd=project, input=input, capture_output=True, text=True)
        assert done.returncode == code, f"{line}\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
        return time.perf_counter() - began

    def train(entry, folder=None, steps=10, more=""):
        keys = {"entry": f"programs.{entry}", "scale": scale, "nproc": 1, "steps": steps}
        (project / "run.yaml").write_text(json.dumps(keys))
        return timed(f"train run.yaml run_dir={folder or entry} {more}")

    steps = 1000 * scale
    yield "`train`, 1,000 steps of a tiny model", train("long_run", "long", steps, f"checkpoint.every={steps // 2}")
    yield "`show` of that run", timed("show long")
    yield "`verify`", timed("verify long")
    yield "`verify --tolerance`", timed("verify long --tolerance 1e-3")
    yield "`reproduce`", timed("reproduce long")
    yield "`resume --debug`", timed(f"resume long --debug --step {steps // 2 + 5}", input="q\n")
    yield "`branch`, for its last step", timed(f"branch long run_dir=other steps={steps + 1}")
    yield "`diff` of the two", timed("diff long other", code=1)
    yield "`mirror`", timed("mirror long")
    yield "`resume`, one step further", timed(f"resume long steps={steps + 1}")
    train("long_run", "one", 300)
    for number in range(20 * scale):
        shutil.copytree(project / "one", project / "many" / str(number))
    yield "`ls`, 20 runs", timed("ls many")
    yield "`report`, 20 runs", timed(f"report {' '.join(f'many/{each}' for each in range(20 * scale))} -o report.html")
    yield "`train -m`, 2 runs", timed(f"train -m run.yaml steps=5 seed=range({2 * scale})")

    yield "`train`, 10 steps of 3M weights", train("large_model")
    yield "`eval` of that run", timed("eval large_model")
    yield "`predict`", timed("predict large_model")
    yield "`verify`", timed("verify large_model")
    yield "`pack`", timed("pack large_model -o large.zip")
    yield "`unpack`", timed("unpack large.zip unpacked")
    yield "`train` with `init_from`", train("large_model", "tuned", 2, "init_from=large_model")
    yield "`train`, 2 steps with `arithmetic=portable`", train("large_model", "portable", 2, "arithmetic=portable")
    if can_run():
        yield "`train`, 10 steps in an object store", train("large_model", url := str(new_url()).replace(" ", "-"))
        shutil.rmtree(project / "runs" / ".stored")
        yield "`show` of that run, on an empty disk", timed(f"show {url}")
        yield "`eval`, likewise", timed(f"eval {url}")

    yield (
        "A replay buffer of 30,000 tuples, with 3 checkpoints",
        train("replay_buffer", None, 30, "checkpoint.every=10"),
    )
    yield "`resume`, one step further", timed("resume replay_buffer steps=31")
    yield "5 loops in one program", train("folds")
    yield "A batch sampler over 100,000 samples", train("batch_sampler")
    yield "A model that grows from 20,000 points", train("growing")
    yield "A Lightning epoch of 100 batches, with as many for validation", train("lightning_module")
    yield "A Transformers epoch of 20 batches, with as many for evaluation", train("transformers_trainer")
    yield "`launch` in a notebook whose cells hold 4 MB", in_a_notebook(project, 10**6 * scale)
    yield "`submit --print`, 2 runs", timed(f"submit -m run.yaml seed=range({2 * scale}) --print")
    yield "`doctor`, which has no size", timed("doctor")

    (project / "samples").mkdir()
    for number in range(2000 * scale):
        (project / "samples" / f"{number}.txt").write_text(str(number))
    (project / "script.py").write_text(SCRIPT)
    yield "`run`, a script that reads 2,000 files", timed(f"run --run-dir script -- {sys.executable} script.py")
    yield "`reproduce` of that run", timed("reproduce script")


def measure(scratch):
    """The two sizes take turns."""
    sizes = []
    for scale in (1, 10):
        (project := Path(scratch, f"wide-{scale}")).mkdir()
        shutil.copy(HERE / "wide_programs.py", project / "programs.py")
        sizes.append(timings(project, scale))
    for (name, usual), (_, large) in zip(*sizes, strict=True):
        yield name, usual, large
