"""`toolkit doctor`: once for real, and its judgement of machines that this one is not."""

import json
import sys

import pytest

from toolkit.commands.doctor import _check_loaded_libraries, check_architectures, check_driver, check_gpus, check_pins
from toolkit.commands.doctor_versions import mismatches

from harness import ROOT, toolkit


def test_it_checks_this_machine_and_a_required_gpu_is_a_failure(tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "", "DOCKER_HOST": "unix:///nonexistent/docker.sock"}
    done = toolkit("doctor", "--json", "--require-gpu", cwd=tmp_path, env=env, code=1)
    findings = {finding["check"]: finding for finding in json.loads(done.stdout)}
    assert findings.keys() >= {"driver", "shared memory", "engine", "pins"}
    assert {findings[check]["status"] for check in ("disk", "libraries", "deepspeed", "collective")} == {"ok"}
    assert "fail" not in {each["status"] for each in json.loads(done.stdout) if each["check"] == "interfaces"}
    assert "interfaces" in findings
    assert "2 ranks" in findings["collective"]["text"]
    assert findings["gpus"]["status"] == "fail"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "status", "words"),
    [
        ((13, 0), "13.0", "ok", "supports CUDA 13.0"),
        ((12, 2), "12.8", "ok", "needs 12.8"),
        ((12, 9), "13.0", "fail", "Update the NVIDIA driver"),
        ((13, 0), None, "note", "install a CUDA build"),
        (None, "13.0", "note", "--gpus all"),
    ],
)
def test_the_driver_is_held_against_cuda(driver, torch_cuda, status, words):
    finding = check_driver(driver, torch_cuda, need_gpu=False)
    assert finding.status == status
    assert words in finding.text


def test_mixed_gpus_fail():
    assert check_gpus(["H100", "H100"], need_gpu=True).text == "2 x H100"
    assert check_gpus(["H100", "A100"], need_gpu=False).status == "fail"


CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]


@pytest.mark.parametrize(
    ("capability", "built_for", "status", "words"),
    [
        (60, CUDA_13, "fail", "(sm_60) is too old"),
        (70, CUDA_13, "fail", "(sm_70) is too old"),
        (75, CUDA_13, "ok", "sm_75"),
        (89, CUDA_13, "ok", "sm_89"),
        (70, ["sm_60", "sm_70", "sm_90"], "ok", "sm_70"),
        (120, ["sm_70", "sm_90"], "fail", "(sm_120) is too new"),
        (120, ["sm_70", "compute_90"], "ok", "sm_120"),
    ],
)
def test_a_card_is_held_against_the_kernels_of_torch(capability, built_for, status, words):
    finding = check_architectures({"Card": capability}, built_for)
    assert finding.status == status
    assert words in finding.text


def test_a_package_off_its_pin_is_named(tmp_path):
    finding = check_pins(ROOT / "requirements", {"numpy": "1.0", "unlocked": "3"})
    assert finding.status == "note"
    assert "numpy is 1.0" in finding.text
    assert check_pins(tmp_path, {}).status == "note"


def test_a_pin_is_the_one_for_this_python(tmp_path):
    own, later = (f"'3.{sys.version_info.minor + more}'" for more in (0, 1))
    markers = [f"< {own}", f">= {own} and python_full_version < {later}", f">= {later}"]
    lines = [f"a=={version} ; python_full_version {marker} \\\n" for version, marker in enumerate(markers)]
    for name in ("common.txt", "cuda.txt"):
        (tmp_path / name).write_text("".join(lines))
    assert [check_pins(tmp_path, {"a": version}).status for version in "012"] == ["note", "ok", "note"]


def test_versions_match_by_whole_numbers():
    pins = {"torch": "2.13.0", "cudnn": "9.20.0.48", "nccl": "2.29.70"}
    found = {"torch": "2.13.0+cpu", "cudnn": "9.20.0", "nccl": "2.29.7"}
    assert mismatches(pins, found) == ["nccl is 2.29.7, but should be 2.29.70"]
    assert mismatches(found, found) == []


def test_what_a_library_prints_at_its_exit_hides_no_version(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("class version: cuda = None\n__version__ = '0'")
    (tmp_path / "deepspeed.py").write_text("import atexit\natexit.register(print, 'On NFS')\n__version__ = '7'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert list(_check_loaded_libraries())[-1].text == "Version 7 imports."
