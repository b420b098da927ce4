import shutil

import pytest

from harness import toolkit


@pytest.fixture(scope="module")
def trained(programs):
    """`trained(*overrides, **environment)` is a run that the file's tests share. Copy it before changing it."""
    runs = {}

    def train(*overrides, **env):
        if (key := (*overrides, *env.items())) not in runs:
            runs[key] = programs.parent / f"run-{len(runs)}"
            code = None if env.keys() & {"STOP_AT", "KILL_AT"} else 0
            toolkit("train", "mover.yaml", f"run_dir={runs[key]}", *overrides, cwd=programs, env=env, code=code)
        return runs[key]

    return train


@pytest.fixture
def copy_of(trained, tmp_path):
    return lambda *overrides, **env: shutil.copytree(trained(*overrides, **env), tmp_path / "run")
