"""Which of the host's folders a run's container gets."""

from pathlib import Path

import pytest

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.config.files import BUILT_IN
from toolkit.launcher.container.mounts import mounts_for


@pytest.fixture
def mounted(project, tmp_path, monkeypatch):
    """Each mount but the project's and the built-in configs', as (source, target, read-only) below tmp_path."""
    monkeypatch.chdir(project)

    def mounts(*overrides):
        *others, last = mounts_for(compose("tricky", overrides), project)
        assert (last.target, last.read_only) == (project, False)
        return {
            (str(each.source.relative_to(tmp_path)), str(each.target.relative_to(tmp_path)), each.read_only)
            for each in others
            if not each.target.is_relative_to(BUILT_IN)
        }

    return mounts


def test_texts_that_only_look_like_paths_mount_nothing(mounted):
    assert mounted("+separator=/", "+scratch=/tmp", "+shell=/bin/sh", "+name=cfgs", f"+prompt={'x' * 5000}") == set()


def test_what_the_config_names_is_read_only_and_the_run_is_not(mounted, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "weights.pt").touch()
    assert mounted("+data.root=../data", f"+start=[{tmp_path}/weights.pt]", "run_dir=../out/a") == {
        ("data", "data", True),
        ("weights.pt", "weights.pt", True),
        ("out/a", "out/a", False),
    }


def test_data_in_the_project_is_read_only_but_for_a_run_inside_it(mounted, project):
    (project / "data").mkdir()
    data, run = f"{project.name}/data", f"{project.name}/data/run"
    assert mounted("+data.root=data", "run_dir=data/run") == {(data, data, True), (run, run, False)}


def test_links_out_of_the_project_lead_somewhere_inside_too(mounted, project, tmp_path):
    (tmp_path / "disk" / "chair").mkdir(parents=True)
    (tmp_path / "scratch").mkdir()
    (tmp_path / "alias").symlink_to("disk")
    (project / "data").symlink_to(tmp_path / "alias")
    (project / "runs").symlink_to("../scratch")
    assert mounted("+data.root=data/chair") == {("disk/chair", "alias/chair", True), ("scratch", "scratch", False)}


def test_a_project_that_is_its_own_data_stays_writable(project, monkeypatch):
    monkeypatch.chdir(project)
    mounts = mounts_for(compose("tricky", ["+data.root=."]), project)
    assert [each.read_only for each in mounts if each.target == project] == [False]


def test_missing_data_and_system_folders_are_refused(mounted):
    with pytest.raises(ToolkitError, match=r"data\.root=\.\./absent does not exist"):
        mounted("+data.root=../absent")
    with pytest.raises(ToolkitError, match="in your project's folder"):
        mounts_for(compose("tricky"), Path("/"))
