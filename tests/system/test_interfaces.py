"""The probes, and what is left of toolkit when private names are gone."""

import os
import sys
from importlib.metadata import version

import pytest

from toolkit.commands import doctor
from toolkit.commands.doctor_interfaces import fault_of
from toolkit.errors import ToolkitError
from toolkit.system import linux
from toolkit.system.interfaces import PYTHON, Interface

from harness import assert_same_run, toolkit


@pytest.fixture
def newer(programs):
    return {"PYTHONPATH": str(programs / "newer")}


def test_a_plain_run_keeps_its_bits_without_the_private_names_and_only_compiling_is_refused(programs, newer, tmp_path):
    usual = toolkit("train", "base.yaml", f"run_dir={tmp_path / 'usual'}", cwd=programs)
    done = toolkit("train", "base.yaml", f"run_dir={tmp_path / 'newer'}", cwd=programs, env=newer)
    assert_same_run(tmp_path / "newer", tmp_path / "usual")
    assert "does not work" not in usual.output
    assert "Traceback" not in done.output
    for name in ("sys._getframe", "PyType_Modified", "bytecode", "MT19937", "_flatten_dense", "_foreach_", "put_"):
        assert name in done.output
    assert f"for making torch.compile repeat, and in torch {version('torch')} that does not work" in done.output


def test_a_feature_that_lost_its_interface_is_refused_by_name(programs, tmp_path):
    lost = ("train", "base.yaml", "workers=0", "lose=_storage_Use_Count")
    done = toolkit(*lost, "backend=fsdp", f"run_dir={tmp_path / 'run'}", cwd=programs, code=None)
    assert done.returncode
    assert "Traceback" not in done.output
    assert f"for backend=fsdp and ZeRO stage 3, and in torch {version('torch')} that does not work" in done.stderr
    assert "go back to a version of torch" in done.stderr


@pytest.mark.long
def test_doctor_names_each_feature_that_lost_an_interface(newer, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", newer["PYTHONPATH"])
    findings = list(doctor._check_interfaces())
    failed, noted = ("".join(each.text for each in findings if each.status == kind) for kind in ("fail", "note"))
    for feature in ("torch.compile", "backend=fsdp", "verify --locate", "stand-ins"):
        assert feature in failed and feature not in noted
    for name in ("sys._getframe", "_foreach_copy_", "_shutdown_workers", "MT19937"):
        assert name in noted and name not in failed
    assert "seeding a run" not in failed


@pytest.mark.parametrize(
    ("probe", "fault"),
    [
        (lambda: True, None),
        (lambda: False, "it behaves differently"),
        (lambda: sys.renamed, "module 'sys' has no attribute 'renamed'"),
        (lambda: os._exit(7), "its probe ended with code 7"),
    ],
)
def test_a_probe_may_pass_differ_raise_or_end_its_process(probe, fault):
    assert fault_of(Interface(PYTHON, "a name", "a feature", "", probe)) == fault


def test_changed_arguments_are_explained_and_other_errors_are_not():
    needed = Interface(PYTHON, "int", "counting", "", bool).required(int)
    with pytest.raises(ToolkitError, match=rf"int for counting, and in Python {sys.version.split()[0]} that"):
        needed(old_argument=1)
    with pytest.raises(ValueError, match="invalid literal"):
        needed("one")


def test_memory_is_shared_and_malloc_left_alone_where_the_c_library_lacks_the_calls(monkeypatch, caplog):
    monkeypatch.setattr(linux, "_libc", object)
    assert not linux.tune_malloc(linux.M_MMAP_MAX, 0)
    with os.fdopen(linux.memory_file("shared"), "r+b", buffering=0) as file:
        file.write(b"kept")
        assert os.pread(file.fileno(), 9, 0) == b"kept"
        assert os.fstat(file.fileno()).st_nlink == 0
    assert "The C library has no memfd_create" in caplog.text
