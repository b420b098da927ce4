import itertools

import pytest

from harness import toolkit

_NUMBERS = itertools.count()


@pytest.fixture(scope="module", autouse=True)
def without_telemetry():
    """Outside CI, TRL reports each trainer to the hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CI", "1")
        yield


@pytest.fixture(scope="module")
def train(programs, request):
    """Returns the run's folder. With `fault`, the run is struck by that, and resumed with the overrides `resume`."""
    options = {"cwd": programs, "preload": request.module.PRELOAD}

    def trained(entry, *overrides, fault=None, resume=()):
        folder = programs.parent / f"run{next(_NUMBERS)}"
        command = "train", "base.yaml", f"entry={entry}", f"run_dir={folder}", *overrides
        done = toolkit(*command, env=fault, code=None if fault else 0, **options)
        if fault:
            assert done.returncode == (75 if "STOP" in fault else 1), done.output
            done = toolkit("resume", folder, *resume, **options)
        assert "no checkpoint can hold" not in done.output
        assert "The loss function changes" not in done.output
        return folder

    return trained
