import itertools

import pytest

from harness import toolkit

_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def train(programs):
    """Returns the run's folder. With `resume`, the run is stopped in step 3, and resumed with those overrides."""

    def trained(entry, *overrides, resume=None):
        folder = programs.parent / f"run{next(_NUMBERS)}"
        stop = {} if resume is None else {"env": {"PREEMPT": "3"}, "code": 75}
        toolkit("train", "base.yaml", f"entry={entry}", f"run_dir={folder}", *overrides, cwd=programs, **stop)
        if resume is not None:
            toolkit("resume", folder, *resume, cwd=programs)
        return folder

    return trained
