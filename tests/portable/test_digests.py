"""A portable run has one digest on any machine, so the tests can store it."""

import pytest
from portable.stored import DIGESTS, PLAIN_CPU, prepare

import arm
import simulated
from harness import long, show, toolkit

WAYS = {
    "as it is": ("nproc=1", {}),
    "sharded": ("nproc=2 backend=fsdp", {}),
    "two threads": ("nproc=1 threads=2", {}),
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
