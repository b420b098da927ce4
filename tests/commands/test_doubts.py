"""What a run cannot settle by itself lowers its guarantee, or keeps it on one rank."""

import pytest

from toolkit.config.compose import compose
from toolkit.config.guarantee import guarantee_of
from toolkit.config.keys import identity
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.errors import ToolkitError

from harness import edit_json, files_of, show, toolkit

LINE = "doubted.py:7: the line"


def train(project, *overrides, stop_at=0, **env):
    env["STOP_AT"] = str(stop_at)
    return toolkit("train", "doubted", "run_dir=run", *overrides, cwd=project, env=env, code=75 if stop_at else 0)


def test_a_doubt_of_any_rank_is_told_once_and_makes_the_run_repeatable(project):
    secret = {"DOUBTED_KEY": "kw83hd0a7s6d5f4g"}
    said = train(project, "nproc=2", stop_at=2, **secret).output
    assert said.count(LINE) == 1
    assert "toolkit reproduce run" in said
    said = toolkit("resume", "run", cwd=project, env=secret).output
    assert LINE not in said
    assert "(repeatable)" in said
    shown = show(project / "run")
    assert (shown["guarantee"], len(shown["doubts"])) == ("repeatable", 1)
    assert LINE in toolkit("show", "run", cwd=project).output
    assert not any(b"kw83hd0a7s6d5f4g" in content for content in files_of(project / "run").values())


def test_a_run_that_needs_one_rank_stays_exact_and_on_one_rank(project):
    assert train(project, "nproc=1", "event=one", stop_at=2).output.count(LINE) == 1
    edit_json(project / "run/hparams.json", lambda config: config.update(nproc="auto"))
    for command in ("resume", "verify", "reproduce"):
        said = toolkit(command, "run", cwd=project).output
        assert "Using one rank" in said
        assert "nproc=2" not in said
        assert "2 ranks" not in said
    assert show(project / "run")["guarantee"] == "exact"


def test_per_rank_counts_only_where_it_is_set(project, monkeypatch):
    monkeypatch.chdir(project)
    plain, lenient = compose("doubted").config, compose("doubted", ["per_rank=[seen]"]).config
    assert (guarantee_of(toolkit_keys(plain)), guarantee_of(toolkit_keys(lenient))) == ("exact", "repeatable")
    older = {key: value for key, value in plain.items() if key != "per_rank"}
    assert identity(older) == identity(plain) != identity(lenient)


@pytest.mark.parametrize("value", ["seen", "3", "[3]", "['']", "null"])
def test_per_rank_must_be_a_list_of_names(project, monkeypatch, value):
    monkeypatch.chdir(project)
    with pytest.raises(ToolkitError, match=r"per_rank.*a list of the names"):
        compose("doubted", [f"per_rank={value}"])


def test_a_reproduction_on_other_ranks_settles_a_doubt_until_the_run_is_extended(project):
    run = project / "run"
    train(project, "nproc=1", stop_at=2)
    assert "until toolkit reproduce passes" in toolkit("resume", "run", "nproc=2", cwd=project).output
    assert show(run)["guarantee"] == "recorded"
    assert "is now 'exact'" in toolkit("reproduce", "run", "--run-dir", "again", cwd=project).output
    assert (show(run)["guarantee"], show(run)["doubts"], show(run)["verified"][0]["nproc"]) == ("exact", [], 3)
    assert show(project / "again")["guarantee"] == "exact"
    toolkit("resume", "run", "steps=5", cwd=project)
    assert (show(run)["guarantee"], len(show(run)["doubts"])) == ("repeatable", 1)


def test_verify_tests_a_doubt_on_other_ranks_and_a_true_one_stays(project):
    train(project, "nproc=1", "scaled=true")
    said = toolkit("verify", "run", cwd=project, code=1).output
    assert LINE in said
    assert "toolkit verify run nproc=1" in said
    assert show(project / "run")["guarantee"] == "repeatable"
