"""A tracker that fails, hangs or is missing."""

import subprocess
import sys

import psutil
import pytest
from reading.folders import copy_run

from toolkit.config.compose import compose
from toolkit.errors import ToolkitError

from harness import files_of, is_alive, rows, show, started, toolkit, wait_until

KEY = "0123456789" * 4


def test_a_hung_server_and_an_unwritable_folder_leave_training_alone(project, reference, silent_server):
    run = project / "run"
    # Root may write anywhere, but not into a file.
    (project / "blocked.py").write_text(
        "import tricky\n"
        "def main(run):\n"
        "    (run.dir / 'summaries').rmdir(), (run.dir / 'summaries').touch()\n"
        "    tricky.main(run)\n"
        "    while not (run.dir / 'go').exists(): tricky.time.sleep(0.05)\n"
    )
    train = ("train", "tricky", "entry=blocked.main", "nproc=1", "run_dir=run", "wandb.mode=online", "wandb.wait=0.5")
    with started(*train, cwd=project, env=silent_server.env | {"WANDB_API_KEY": KEY}) as process:
        wait_until(silent_server.was_called, process)
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert "wandb-core" in [each.name() for each in descendants if is_alive(each)]
        (run / "go").touch()
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    assert (show(run)["status"], show(run)["digest"]) == ("finished", show(reference)["digest"])
    assert rows(run) == rows(reference)
    assert output.count("TensorBoard failed") == 1
    assert "The mirror in TensorBoard and W&B is incomplete" in output
    assert "Traceback" not in output
    wait_until(lambda: not any(map(is_alive, descendants)), seconds=10)
    assert KEY.encode() not in b"".join(files_of(run).values())


def test_mirror_fails_when_a_tracker_does(reference, tmp_path):
    run = copy_run(reference, tmp_path / "run")
    (run / "wandb").touch()
    done = toolkit("mirror", run, "--wandb", "offline", cwd=tmp_path, code=1)
    assert "W&B failed" in done.output
    assert "Traceback" not in done.output


def test_a_missing_package_is_refused_before_ranks_start(project):
    script = "import sys; sys.modules['wandb'] = None; from toolkit.cli.main import main; sys.exit(main())"
    arguments = ["train", "tricky", "wandb.mode=offline", "run_dir=run"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=project, capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install 'wandb" in done.stderr
    assert not list(project.glob("run/logs/*"))


@pytest.mark.parametrize("override", ["wandb.mode=on", "wandb.project=a/b", "tags=one", "wandb.tags=['']"])
def test_bad_settings_are_refused(project, override):
    with pytest.raises(ToolkitError, match=f"'{override.partition('=')[0]}' is .* must be"):
        compose(str(project / "cfgs" / "tricky.yaml"), [override])
