"""`arithmetic=portable`. Each such run first checks the stored hash of every operation on its card."""

import pytest
from portable.stored import DIGESTS, prepare

from harness import show

pytestmark = pytest.mark.long

USUAL = {"zoo", "mipnerf_dyn"}
NEED_TRANSFORMERS = {"hub_models", "ppo_sentiment"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.wide] * (name not in USUAL)) for name in DIGESTS]
)
def test_a_stored_digest(name, machine, once):
    """{name} with arithmetic=portable has the digest that is stored from a CPU."""
    if name in NEED_TRANSFORMERS:
        pytest.importorskip("transformers", reason="needs transformers")
    tiny = prepare(name, once, machine.folder)
    machine.toolkit(*tiny.command(*machine.one_rank), preload=tiny.preload)
    if (digest := machine.result("run")[0]) != DIGESTS[name]:
        # Another version of a library may build another model, which is no fault of the card's.
        machine.toolkit(*tiny.command("device=cpu", "nproc=1", "run_dir=host"), preload=tiny.preload)
        is_alike = show(machine.folder / "host")["digest"] == digest
        pytest.fail(f"Its digest is {digest}, and this machine's CPU gives {'the same' if is_alike else 'another'}.")


def test_a_move(machine, once):
    """A portable run that moves from the CPU to a card and back has that digest too."""
    tiny = prepare("zoo", once, machine.folder)
    machine.toolkit(*tiny.command("device=cpu", "nproc=1", "steps=2"))
    machine.toolkit("resume", "run", "steps=4", *machine.many_ranks)
    machine.toolkit("resume", "run", "steps=5", "device=cpu", "nproc=1")
    summary = show(machine.folder / "run")
    assert [attempt["device"] for attempt in summary["attempts"]] == ["cpu", machine.device, "cpu"]
    assert (summary["digest"], summary["guarantee"]) == (DIGESTS["zoo"], "exact")
