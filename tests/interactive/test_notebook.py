"""toolkit.launch in a real Jupyter kernel."""

import contextlib
import json
import os
import sys
import threading

import psutil
import pytest

from harness import code_block, files_of, is_alive, refused, rows, show, toolkit, wait_until

KEY = "sk-" + "Zq8xK2vB9wLm4RtY7nPc3JdF"


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        import nbformat

        self.client.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
        self.client.execute_cell(cell, len(self.client.nb.cells) - 1)
        return cell.outputs

    def text(self, source, error=None):
        outputs = self.run(source)
        assert [each.ename for each in outputs if each.output_type == "error"] == [error] * bool(error), outputs
        parts = (
            each.get("text") or each.get("data", {}).get("text/plain") or each.get("traceback") for each in outputs
        )
        return "\n".join(part if isinstance(part, str) else "\n".join(part or []) for part in parts)


@contextlib.contextmanager
def notebook(folder):
    """Its kernel is this interpreter, and is reached through files in a folder of its own."""
    nbclient = pytest.importorskip("nbclient")
    import nbformat
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    (spec := folder / ".jupyter" / "ours").mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "ours", "language": "python"}))
    specs = KernelSpecManager(kernel_dirs=[str(spec.parent)])
    manager = AsyncKernelManager(kernel_name="ours", kernel_spec_manager=specs)
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(), manager, allow_errors=True, startup_timeout=300)
    env = os.environ | {"IPYTHONDIR": str(spec.parent), "JPY_SESSION_NAME": str(folder / "sine wave.ipynb")}
    with client.setup_kernel(cwd=str(folder), env=env, cleanup_kc=True):
        yield Notebook(client)


def manuals_cells():
    return [code_block("docs/guides/notebook.md", each) for each in ("class Net(", "def main(run)", "toolkit.launch(")]


def test_a_notebook_trains_on_two_ranks_and_its_run_verifies_without_it(tmp_path):
    definitions, main, launch = manuals_cells()
    with notebook(tmp_path) as cells:
        cells.text(definitions.replace("WIDTH = 32", "WIDTH = 3"))
        cells.text(f"%%time\nAPI_KEY = '{KEY}'\n{main}")
        cells.text(definitions)
        shown = cells.text(launch)
    assert "200/200" in shown
    assert "on 2 ranks" in shown
    (run,) = tmp_path.glob("runs/*/")
    assert (show(run)["name"], show(run)["guarantee"]) == ("sine wave", "exact")
    source = (run / "source" / "notebook" / "toolkit_notebook.py").read_text()
    assert main in source
    assert "WIDTH = 32" in source
    assert not any(KEY.encode() in content for content in files_of(run).values())
    verified = toolkit("verify", run, "--steps", 4, "nproc=1", cwd=tmp_path)
    assert "Verified" in verified.output
    assert "came from a notebook" in refused("eval", run, "--edited-source", cwd=tmp_path)


WAITING = """
import time
from pathlib import Path

def main(run):
    print("key:", API_KEY, len(API_KEY))
    learner = run.learner("model", Net(), lambda params: torch.optim.Adam(params, 0.01))
    data = run.loader(dataset, 8, 2)
    for step in run.steps(run.config.steps):
        run.log(learner.update(lambda model, batch: (model(batch[0]) - batch[1]).square().mean(), next(data)))
        time.sleep(0.1 * ("SLOW" in os.environ))
    return step
"""


@pytest.mark.long
def test_an_interrupted_kernel_stops_the_run_which_goes_on_anywhere(tmp_path):
    launch = "toolkit.launch(main, {'steps': 600, 'nproc': 2, 'run_dir': %r, 'login': API_KEY, 'tensorboard': False})"
    run, family = tmp_path / "run", []

    def interrupt(manager):
        wait_until(lambda: len(rows(run)) > 3)
        family.extend(psutil.Process(manager.provisioner.pid).children(recursive=True))
        os.killpg(manager.provisioner.pgid, 2)  # as Jupyter's button does

    with notebook(tmp_path) as cells:
        cells.text(manuals_cells()[0])
        cells.text(f"import os\nAPI_KEY = '{KEY}'\n%env SLOW=1\n{WAITING}")
        threading.Thread(target=interrupt, args=[cells.client.km], daemon=True).start()
        shown = cells.text(launch % "run", error="KeyboardInterrupt")
        assert "To go on: toolkit resume run" in shown
        assert "launch.py" not in shown
        assert len(family) >= 3
        assert not any(map(is_alive, family))
        assert (show(run)["status"], show(run)["checkpoints"]) == ("interrupted", [show(run)["step"]])

        cells.text(WAITING.replace("0.1 *", "1 / (step - 2) ** 2 *") + "del os.environ['SLOW']")
        assert "time.sleep(1 / (step - 2)" in cells.text(launch % "straight", error="ToolkitError")
        assert "Finished at step 600" in cells.text(WAITING + launch % "straight")
        assert "finished already" in cells.text(launch % "straight")
        edit = "dataset.tensors[1].mul_(2)\n"
        assert "toolkit_notebook.pickle" in cells.text(edit + launch % "straight", error="ToolkitError")
        refusal = cells.text(f"dataset = open('run/hparams.json')\n{launch % 'other'}", error="ToolkitError")
        assert "dataset, which main uses, cannot be copied" in refusal
        assert "launch.py" not in refusal

    assert "TOOLKIT_SECRET_API_KEY" in toolkit("resume", run, cwd=tmp_path, code=2).stderr
    exported, moved = {"TOOLKIT_SECRET_API_KEY": KEY}, run.rename(tmp_path / "moved")
    assert (
        "key: <secret:TOOLKIT_SECRET_API_KEY> 27"
        in toolkit("resume", moved, "nproc=3", cwd=tmp_path, env=exported).output
    )
    assert show(moved)["digest"] == show(tmp_path / "straight")["digest"]
    session = toolkit("resume", moved, "--debug", "--step", 300, cwd=tmp_path, env=exported, input="p WIDTH, step\n")
    assert "(32, 300)" in session.output
    assert [name for name, content in files_of(tmp_path).items() if KEY.encode() in content and name[0] != "."] == []
