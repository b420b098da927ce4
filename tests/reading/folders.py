"""Run folders for the reading commands: edited copies of a real run, so that no test has to train."""

import contextlib
import hashlib
import io
import itertools
import json
import math
import random
import shutil
from types import SimpleNamespace

from toolkit.cli.main import main
from toolkit.record.checkpoints import Checkpoint


def command(*arguments, code=0):
    """Run a command in this process, which spares an interpreter's start."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        assert main(list(map(str, arguments))) == code, out.getvalue() + err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def as_json(*arguments, code=0):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(command(*arguments, "--json", code=code).out, parse_constant=refuse)


@contextlib.contextmanager
def editing(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def copy_run(original, path, *, name=None, status=None, **config):
    shutil.copytree(original, path)
    with editing(path / "manifest.json") as manifest:
        manifest.update(id=hashlib.sha256(path.name.encode()).hexdigest()[:8], name=name or path.name)
        manifest["attempts"][-1]["status"] = status or "finished"
    with editing(path / "hparams.json") as hparams:
        hparams.update(config)
    return path


def write_rows(run, rows):
    with (run / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def edit_rows(run, change):
    """`change(row)` gives what to put into that row."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    write_rows(run, [row | (change(row) or {}) for row in rows])


def edit_tensor(run, step, name):
    checkpoint = Checkpoint(run / "checkpoints" / f"step-{step:08d}", step)
    with editing(checkpoint.path / "digests.json") as digests:
        digests[name] = "0" * 64
    checkpoint.index["digest"] = hashlib.sha256(name.encode()).hexdigest()
    checkpoint.amend(checkpoint.index["row"], checkpoint.index["latest"])


def edit_source(run, name, old, new):
    path = run / "source" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with editing(run / "source.json") as index:
        index["files"][name] = hashlib.sha256(path.read_bytes()).hexdigest()


def drop_checkpoints(run):
    shutil.rmtree(run / "checkpoints")
    return run


def script_run(original, path, outputs, seed=0):
    """As `toolkit run` leaves one: no checkpoints, metrics or experiment keys, but the hashes of written files."""
    drop_checkpoints(copy_run(original, path))
    for name in ("metrics.jsonl", "imports.json", "data.json"):
        (path / name).unlink(missing_ok=True)
    (path / "hparams.json").write_text(json.dumps({"seed": seed, "nproc": 1, "command": ["python", "train.py"]}))
    hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in outputs.items()}
    (path / "outputs.json").write_text(json.dumps(hashes))
    with editing(path / "manifest.json") as manifest:
        manifest["guarantee"] = "recorded"
    return path


def long_rows(steps, diverge_at=math.inf):
    """Five metrics and a fingerprint at each step, an evaluation at each 1,000th, and a spike a third of the way."""
    noise = random.Random(0)
    yield {"step": 0, "samples": 140}
    for step in range(1, steps + 1):
        loss = 40.0 if step == steps // 3 else 3 / math.sqrt(step) * (1 + noise.random()) * (1 + (step >= diverge_at))
        row = {"step": step, "loss": loss, "lr": 1e-3 * (1 - step / steps), "grad_norm": 1 + noise.random()}
        row |= {"accuracy": 1 - min(1, loss), "tokens": 4096 * step}
        if step % 1000 == 0:
            row["val/loss"] = 5 / math.sqrt(step)
        yield row | {"fingerprint": f"{2 * step + (step >= diverge_at):016x}"}


def sweep(original, parent, rates, steps, seeds=3):
    """Higher rates learn sooner and overfit sooner, and the highest blows up on its last seed."""
    runs = []
    for lr, seed in itertools.product(rates, range(seeds)):
        noise, rows = random.Random(f"{lr} {seed}"), []
        luck = noise.uniform(0.85, 1.15)
        for step in range(1, steps + 1):
            loss = luck * (0.02 + 2.3 / (1 + 25 * lr * step))
            row = {"step": step, "loss": loss * noise.lognormvariate(0, 0.25), "lr": lr * (1 - step / steps)}
            if step % 60 == 0:
                row["val/loss"] = loss + 0.2 * luck + 0.06 * lr * step + noise.gauss(0, 0.01)
            blown = (lr, seed) == (rates[-1], seeds - 1) and step > steps / 2
            rows.append(row | {name: "nan" for name in row if blown and "loss" in name})
        run = copy_run(original, parent / f"{lr}-{seed}", name="rings", seed=seed, optimizer={"lr": lr})
        write_rows(drop_checkpoints(run), rows)
        runs.append(run)
    return runs
