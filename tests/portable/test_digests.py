"""A portable run has one digest on any machine, so the tests can store it."""

import pytest
from portable.stored import DIGESTS, PLAIN_CPU, prepare

import arm
import simulated
from harness import code_block, long, show, toolkit

WAYS = {
    "as it is": ("nproc=1", {}),
    "sharded": ("nproc=2 backend=fsdp", {}),
    "two threads": ("nproc=1 threads=2", {"OMP_WAIT_POLICY": "passive"}),  # spinning threads crawl beside other tests
    "no vector kernels": ("nproc=1", PLAIN_CPU),
    "simulated GPU": ("nproc=1 device=cuda", simulated.environment()),
}
QUICK = [("zoo", "sharded"), ("mipnerf_dyn", "two threads")]


@pytest.mark.parametrize(
    ("name", "way"), [(name, way) if (name, way) in QUICK else long(name, way) for name in DIGESTS for way in WAYS]
)
def test_a_run_has_its_stored_digest(once, tmp_path, name, way):
    tiny, (overrides, env) = prepare(name, once, tmp_path), WAYS[way]
    toolkit(*tiny.command("device=cpu", *overrides.split()), cwd=tmp_path, env=env, preload=tiny.preload)
    assert (show(tmp_path / "run")["digest"], show(tmp_path / "run")["guarantee"]) == (DIGESTS[name], "exact")


@pytest.mark.long
@arm.needed
@pytest.mark.parametrize("name", DIGESTS)
def test_it_has_the_same_on_arm(once, tmp_path, name):
    arm.toolkit(once, *prepare(name, once, tmp_path).command("nproc=1"), cwd=tmp_path)
    assert show(tmp_path / "run")["digest"] == DIGESTS[name]


@pytest.mark.long
@pytest.mark.parametrize("is_on_arm", [False, pytest.param(True, marks=arm.needed)], ids=["here", "on arm"])
def test_the_readmes_command_prints_the_readmes_digest(once, tmp_path, is_on_arm):
    command, *_, digest = code_block("README.md", "arithmetic=portable", language="console").splitlines()
    words = command.removeprefix("$ toolkit ").split()
    said = arm.toolkit(once, *words, cwd=tmp_path) if is_on_arm else toolkit(*words, cwd=tmp_path).output
    assert digest in said.splitlines()
