"""Which graph serves a call must not depend on the calls before it."""

import pytest
import torch
from torch._dynamo.decorators import mark_unbacked

from toolkit.arithmetic import compiling

LENGTHS = range(2, 6)


@pytest.fixture(autouse=True)
def as_in_a_rank():
    compiling.make_compilation_repeatable()
    yield
    torch.compiler.reset()


def graphs_used(lengths, mark=lambda values, axis: None, **options):
    """For each length, the code and the example shapes of the graphs that served it."""
    used = []

    def backend(graph, examples):
        described = graph.code, [str(getattr(each, "shape", each)) for each in examples]
        return lambda *inputs: used.append(described) or graph(*inputs)

    compiled, served = torch.compile(lambda values, rate: values.sum() * rate, backend=backend, **options), {}
    for length in lengths:
        mark(values := torch.ones(length), 0)
        assert compiled(values, length / 2) == length**2 / 2
        served[length], used[:] = list(used), []
    torch.compiler.reset()
    return served


@pytest.mark.parametrize(
    "options", [{}, {"dynamic": True}, {"mark": torch._dynamo.mark_dynamic}], ids=["plain", "dynamic", "marked"]
)
def test_the_order_of_shapes_and_numbers_and_the_limit_change_nothing(options):
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        rising, falling = graphs_used(LENGTHS, **options), graphs_used(reversed(LENGTHS), **options)
    assert rising == falling
    assert all(len(graphs) == 1 for graphs in rising.values())


def test_an_unbacked_size_is_compiled_once():
    graphs = []
    compiled = torch.compile(lambda values: values.sum(), backend=lambda graph, _: graphs.append(graph) or graph)
    for length in LENGTHS:
        mark_unbacked(values := torch.ones(length), 0)
        assert compiled(values) == length
    assert len(graphs) == 1


def test_many_compilations_are_mentioned_once(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "_MANY_COMPILATIONS", 2)
    compiling._compilations.clear()
    graphs_used(LENGTHS)
    assert caplog.text.count("Pad the inputs to a few shapes") == 1


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_no_mode_times_kernels_or_reuses_its_outputs(mode):
    chosen = torch._TorchCompileInductorWrapper(mode, None, None).config
    assert (chosen["deterministic"], chosen["triton.cudagraphs"]) == (True, False)
