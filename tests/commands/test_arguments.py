"""What users type, and what they hand to toolkit.launch. No rank is started."""

from types import SimpleNamespace

import numpy as np
import pytest

from toolkit import ToolkitError
from toolkit.cli.main import main
from toolkit.commands.launch import _as_config
from toolkit.launcher.supervisor import Outcome
from toolkit.script import recording


@pytest.fixture
def recorded(monkeypatch):
    """The arguments with which `toolkit run` records its script."""
    calls, ended = [], SimpleNamespace(outcome=Outcome("finished"))
    monkeypatch.setattr(recording, "record_script", lambda *arguments: calls.extend(arguments) or ended)
    return calls


def test_only_the_launchers_own_local_rank_is_dropped(recorded, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert main(["--local_rank=1", "run", "--", "train.py", "--local_rank=1"]) == 0
    assert recorded[0] == ["train.py", "--local_rank=1"]


def test_a_tilde_that_the_shell_left_alone_is_the_home_folder(recorded, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["run", "--run-dir=~/record", "--", "true"]) == 0
    assert tmp_path / "record" in recorded


@pytest.mark.parametrize("command", ["ls", "show", "train", "unpack a.zip"])
def test_a_tilde_without_its_slash_is_refused(command, capsys):
    assert main([*command.split(), "~no-such-user/a"]) == 2
    assert "Write ~/" in capsys.readouterr().err


def test_launch_takes_the_numbers_and_texts_of_a_search_in_numpy():
    given = {"lr": np.logspace(-1, 0, 2)[0], "sizes": list(np.arange(2)), "name": np.array(["a"])[0], "warp": True}
    assert repr(_as_config(given)) == "{'lr': 0.1, 'sizes': [0, 1], 'name': 'a', 'warp': True}"


@pytest.mark.parametrize("given", [{"prompt": "costs ${"}, {(1, 2): 3}])
def test_launch_refuses_what_omegaconf_cannot_hold(given):
    with pytest.raises(ToolkitError, match="cannot take"):
        _as_config(given)
