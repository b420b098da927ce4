import json
import shutil

import pytest

from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.errors import ToolkitError
from toolkit.launcher.placement import rank_environment
from toolkit.record.folder import RunFolder
from toolkit.record.provenance import machine, toolkit_code
from toolkit.record.provenance.drift import machine_changes
from toolkit.record.provenance.places import Places
from toolkit.record.provenance.schema import read_provenance
from toolkit.record.provenance.source_files import source_files

from harness import ROOT, edit_json


@pytest.fixture
def folder(tmp_path):
    return RunFolder(shutil.copytree(ROOT / "tests" / "release" / "stored" / "format-1", tmp_path / "run"))


def test_what_the_release_wrote_and_what_is_collected_today_are_read_whole(folder):
    assert read_provenance(folder, 1) == json.loads(folder.provenance(1).read_text())
    today = machine.collect(ROOT, "cpu", {}) | {"later": 1}
    folder.provenance(2).write_text(json.dumps(today))
    assert read_provenance(folder) == today


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content["versions"].pop("torch"), "versions.torch: Field required"),
        (lambda content: content["hardware"].update(gpus="A100"), "hardware.gpus: Input should be a valid list"),
        (lambda content: content["packages"].update(numpy=2), "packages.numpy: Input should be a valid string"),
    ],
)
def test_damage_is_named_by_its_file_and_key(folder, damage, message):
    edit_json(folder.provenance(2), damage)
    with pytest.raises(ToolkitError, match=rf"attempt-2.json is damaged \({message}\)"):
        read_provenance(folder)


def test_the_hash_of_toolkit_follows_its_code_wherever_it_lies(tmp_path):
    copy = shutil.copytree(ROOT / "toolkit", tmp_path / "toolkit", ignore=shutil.ignore_patterns("__pycache__"))
    assert toolkit_code.hash_of(toolkit_code.files_below(copy)) == toolkit_code.installed_hash()
    (copy / "core" / "seeds.py").write_text("")
    assert toolkit_code.hash_of(toolkit_code.files_below(copy)) != toolkit_code.installed_hash()


def test_a_line_of_gitignore_that_is_no_pattern_is_passed_over(tmp_path):
    (tmp_path / ".gitignore").write_text("data\\\n!\n[z-a].py\nprivate.py\n")
    (tmp_path / "private.py").touch(), (tmp_path / "train.py").touch()
    assert list(source_files(tmp_path, None)) == [tmp_path / "train.py"]


def test_torchs_compiled_kernels_are_no_data_wherever_the_caches_lie(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache/1000")  # as in our image
    monkeypatch.setenv("PYTORCH_KERNEL_CACHE_PATH", "/scratch/jit")
    places = Places.around("/project", [], [])
    for folder in ("/cache/1000/torch/kernels", "/scratch/jit", "/home/me/.cache/torch/kernels"):
        assert not places.is_watched(f"{folder}/erfinv_vectorized4_kernel_arch9.0_nvrtc13.0_sass")
    assert places.is_watched("/cache/1000/torch/hub/checkpoints/resnet50.pth")


@pytest.mark.parametrize(
    "name", ["TORCH_CUDNN_USE_HEURISTIC_MODE_B", "TORCH_DISABLE_NATIVE_JIT", "DISABLE_ADDMM_CUDA_LT"]
)
def test_a_resume_chooses_kernels_as_the_run_did(monkeypatch, name):
    recorded = machine.collect(None, "cuda", {name: "1"})["environment"]
    assert rank_environment(ToolkitKeys(), recorded)[name] == "1"
    monkeypatch.setenv(name, "1")
    assert name not in rank_environment(ToolkitKeys(), {})


@pytest.mark.parametrize("imported", [["torch"], None])
def test_a_package_that_brings_gpu_kernels_counts_without_being_imported(folder, imported):
    def changes(device, before, after):
        old, new = (read_provenance(folder) | {"device": device, "packages": each} for each in (before, after))
        return machine_changes(old, new, imported)

    more = {"nvidia-cutlass-dsl": "4.4", "nvidia-ml-py": "13", "ruff": "1"}
    assert changes("cuda", {}, more) == ["nvidia-cutlass-dsl: was not installed, is 4.4"]
    assert changes("cuda", {"helion": "1.2"}, {}) == ["helion: was 1.2, is not installed"]
    assert changes("cuda", {"helion": "1.2"}, {"helion": "1.3"}) == ["helion: was 1.2, is 1.3"]
    assert changes("cuda", more, more) == changes("cpu", {}, more) == []


@pytest.mark.parametrize(
    "pattern", ["labels/{}.json", "{}.json", "labels/{}/label.json", "tools/{}.json", "cfgs/sweep/{}.yaml"]
)
def test_a_label_for_each_sample_is_no_source(tmp_path, pattern):
    source = ["cfgs/ds.json", "cfgs/net.yaml", "tools/convert.py", "tools/convert.yaml", "train.py"]
    for name in (*source, *map(pattern.format, range(501))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert source_files(tmp_path, None) == [tmp_path / name for name in source]


def test_ignored_files_make_no_data_of_a_config(tmp_path):
    (tmp_path / ".gitignore").write_text("result_*.json")
    for name in ("config.json", *map("result_{}.json".format, range(501))):
        (tmp_path / name).touch()
    assert source_files(tmp_path, None) == [tmp_path / "config.json"]
