"""Each backend and precision, on the kernels that do not repeat by default."""

from importlib.util import find_spec

import pytest

from harness import show

pytestmark = pytest.mark.long

BACKENDS = {
    "exact": ["backend=exact"],
    "fsdp": ["backend=fsdp"],
    "ddp": ["backend=ddp"],
    **{f"zero{stage}": ["backend=deepspeed", f"deepspeed.stage={stage}"] for stage in range(4)},
}
AT_ANY_RANK_COUNT = {"exact", "fsdp", "zero0", "zero1"}


def cases(pairs, usual):
    """Those that are not `usual` are left to --wide."""
    for backend, precision in pairs:
        marks = [pytest.mark.wide] * ((backend, precision) not in usual)
        marks += [pytest.mark.gpu] * (backend not in ("exact", "fsdp"))
        is_absent = backend.startswith("zero") and not find_spec("deepspeed")
        yield pytest.param(backend, precision, marks=[*marks, pytest.mark.skipif(is_absent, reason="needs DeepSpeed")])


@pytest.mark.parametrize(
    ("backend", "precision"),
    list(
        cases(
            [(backend, precision) for backend in BACKENDS for precision in ("fp32", "bf16", "fp16")]
            + [("exact", "fp64")],
            usual=[("exact", "bf16"), ("fsdp", "fp16")],
        )
    ),
)
def test_a_resume(backend, precision, machine):
    """{backend} in {precision}: convolutions, attention and embeddings keep their bits through a resume."""
    is_exact = backend in AT_ANY_RANK_COUNT
    first, second = (machine.one_rank, machine.many_ranks) if is_exact else [machine.every_card] * 2
    train = ["train", "cuda_kernels", *BACKENDS[backend], f"precision={precision}"]
    machine.toolkit(*train, *first, "run_dir=straight")
    machine.toolkit(*train, *second, "run_dir=resumed", "steps=6")
    machine.toolkit("resume", "resumed", "steps=16", *first)

    digest, rows = machine.result("straight")
    assert machine.result("resumed") == (digest, rows)
    assert show(machine.folder / "resumed")["guarantee"] == ("exact" if is_exact else "repeatable")
    # Runs that skip every update would agree too.
    assert rows[-1]["loss"] < 0.9 * rows[0]["loss"]


@pytest.mark.parametrize(
    ("backend", "precision"),
    list(
        cases(
            [(backend, "fp32") for backend in BACKENDS] + [("zero2", "fp16"), ("zero3", "bf16")],
            usual=[("exact", "fp32"), ("ddp", "fp32")],
        )
    ),
)
def test_against_plain_torch(backend, precision, machine):
    """{backend} in {precision}: the weights follow plain PyTorch's."""
    half = "deepspeed.config={fp16:{enabled:auto,auto_cast:true,initial_scale_power:8}}"
    settings = [*BACKENDS[backend], half, f"precision={precision}", "steps=6"]
    machine.toolkit("train", "versus", *settings, *machine.every_card, "run_dir=run")
    assert show(machine.folder / "run")["metrics"]["gap"] < (1e-5 if precision == "fp32" else 2e-2)
