"""A ZeRO run of each release resumes to the bits that it would have had, and a new run of its program has them too."""

import shutil

import pytest

from harness import ROOT, copy_as_if_killed, rows, show, toolkit


@pytest.mark.long
@pytest.mark.parametrize("overrides", ["deepspeed.config=zero3 precision=bf16", "deepspeed.config=zero2_offload"])
def test_zero_keeps_its_bits(release, tmp_path, overrides):
    pytest.importorskip("deepspeed")
    project = shutil.copytree(ROOT / "tests" / "zero" / "project", tmp_path / "project")
    train = ["train", "uneven.yaml", "new_features=false", "backend=deepspeed", "nproc=2", *overrides.split()]
    toolkit(*train, "run_dir=released", cwd=project, env=release.env)
    released, resumed = project / "released", copy_as_if_killed(project / "released", project / "resumed")
    toolkit("resume", resumed, cwd=project)
    assert (rows(resumed), show(resumed)["digest"]) == (rows(released), show(released)["digest"])
    toolkit(*train, "run_dir=new", cwd=project)
    assert show(project / "new")["digest"] == show(released)["digest"]
