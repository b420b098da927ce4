"""Random uses of the operations that have stand-ins, on torch's default device."""

import contextlib
import math
from functools import partial

import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
FULL = [torch.float64, torch.float32]


@contextlib.contextmanager
def strictly():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Case:
    """Draws the inputs of one example."""

    def __init__(self, data):
        self.draw = data.draw
        torch.manual_seed(self.number(0, 999))

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def flag(self):
        return self.draw(st.booleans())

    def pictures(self, dimensions, smallest=1, needs_batch=False):
        leading = self.numbers(2 if needs_batch or self.flag() else 1, 1, 3)
        values = torch.randn(*leading, *self.numbers(dimensions, smallest, smallest + 6))
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if self.flag() else values


def sampling(case):
    dimensions = case.one_of(2, 3)
    values = case.pictures(dimensions, needs_batch=True)
    grid = torch.randn(len(values), *case.numbers(dimensions, 1, 4), dimensions) * case.one_of(0.5, 3)
    options = {
        "mode": case.one_of("bilinear", "nearest", *["bicubic"] * (dimensions == 2)),
        "padding_mode": case.one_of("zeros", "border", "reflection"),
        "align_corners": case.flag(),
    }
    return partial(F.grid_sample, **options), [values, grid]


def interpolation(case):
    mode, dimensions = case.one_of(("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3))
    values = case.pictures(dimensions, smallest=case.one_of(1, 3), needs_batch=True)
    options = {"mode": mode, "align_corners": case.flag(), "antialias": dimensions == 2 and case.flag()}
    if case.flag():
        return partial(F.interpolate, size=case.numbers(dimensions, 1, 12), **options), [values]
    scales = [case.one_of(0.4, 0.5, 1.0, 1.7, 2.0, 3.3) for _ in range(dimensions)]
    # Where a scale leaves the size of an axis as it is, the CPU's kernels ignore it, and CUDA's do not.
    sizes = zip(values.shape[2:], scales, strict=True)
    assume(all(scale == 1 or int(size * scale) not in (0, size) for size, scale in sizes))
    return partial(F.interpolate, scale_factor=scales, **options), [values]


def adaptive_pooling(case):
    dimensions = case.one_of(1, 2, 3)
    pool = getattr(F, f"adaptive_{case.one_of('avg', 'max')}_pool{dimensions}d")
    return partial(pool, output_size=case.numbers(dimensions, 2, 9)), [case.pictures(dimensions)]


def pooling_in_3d(case):
    kernel = case.numbers(3, 1, 3)
    options = {
        "kernel_size": kernel,
        "stride": case.one_of(None, 2, case.numbers(3, 1, 3)),
        "padding": [case.number(0, each // 2) for each in kernel],
        "ceil_mode": case.flag(),
    }
    averaging = {"count_include_pad": case.flag(), "divisor_override": case.one_of(None, 5)}
    pool = partial(F.avg_pool3d, **averaging) if case.flag() else F.max_pool3d
    return partial(pool, **options), [case.pictures(3, smallest=3).contiguous()]


def fractional_pooling(case):
    dimensions = case.one_of(2, 3)
    values = case.pictures(dimensions, smallest=6, needs_batch=True)
    pool, size = getattr(F, f"fractional_max_pool{dimensions}d"), case.numbers(dimensions, 1, 4)
    offsets = torch.rand(*values.shape[:2], dimensions)
    return lambda values: pool(values, 2, size, _random_samples=offsets.to(values.dtype)), [values]


def unpooling(case):
    dimensions, stride = case.one_of(1, 2, 3), case.one_of(1, 2)
    whole = case.pictures(dimensions, smallest=2, needs_batch=dimensions == 3).contiguous()
    values, indices = getattr(F, f"max_pool{dimensions}d")(whole, 2, stride, return_indices=True)
    unpool = getattr(F, f"max_unpool{dimensions}d")
    return lambda values: unpool(values, indices, 2, stride, output_size=whole.shape[-dimensions:]), [values]


def padding(case):
    dimensions, mode = case.one_of(1, 2, 3), case.one_of("reflect", "replicate")
    pads = case.numbers(2 * dimensions, case.one_of(0, -1), 3 if mode == "reflect" else 12)
    return partial(F.pad, pad=pads, mode=mode), [case.pictures(dimensions, smallest=4)]


def pixel_loss(case):
    scores = case.pictures(case.one_of(1, 2, 3), needs_batch=True).contiguous()
    targets, ignored = torch.randint(scores.shape[1], scores[:, 0].shape), case.one_of(-100, 0, 255)
    targets[torch.rand(targets.shape) < case.one_of(0, 0.3, 1)] = ignored
    weight, reduction = case.one_of(None, torch.randint(1, 9, scores.shape[1:2]) / 4), case.one_of("mean", "sum")

    def loss(scores):
        weights = None if weight is None else weight.to(scores.dtype)
        return F.nll_loss(scores, targets, weights, ignore_index=ignored, reduction=reduction)

    return loss, [scores]


def ctc(case):
    frames, batch, classes, longest = case.number(1, 9), case.number(1, 3), case.number(2, 5), case.number(1, 4)
    blank = case.number(0, classes - 1)
    durations, lengths = case.numbers(batch, 1, frames), case.numbers(batch, 0, longest)
    targets = (torch.randint(1, classes, (batch, longest), dtype=case.one_of(torch.long, torch.int)) + blank) % classes
    if case.flag() and any(lengths):
        targets = torch.cat([row[:length] for row, length in zip(targets, lengths, strict=True)])
    if case.flag():
        durations, lengths = torch.tensor(durations), torch.tensor(lengths)
    options = (targets, durations, lengths, blank, case.one_of("none", "mean"), case.flag())
    return lambda scores: F.ctc_loss(scores.log_softmax(2), *options), [torch.randn(frames, batch, classes)]


def embedding_bags(case):
    indices, offsets = torch.randint(5, (9,)), torch.tensor([0, *sorted(case.numbers(3, 0, 9))])
    options = {"mode": "max", "padding_idx": case.one_of(None, 2), "include_last_offset": case.flag()}
    return lambda table: F.embedding_bag(indices, table, offsets, **options), [torch.randn(5, case.number(1, 4))]


def putting(case):
    target, adds = case.pictures(2), case.flag()
    count = case.number(0, target.numel())
    index = torch.randint(-target.numel(), target.numel(), (count,)) if adds else torch.randperm(target.numel())[:count]
    put = case.one_of(torch.Tensor.put, lambda target, *rest: target.clone().put_(*rest))
    return lambda target, source: put(target, index, source, adds), [target, torch.randn(count)]


def reducing(case):
    target, keeps = case.pictures(1), case.flag()
    dim = case.number(-target.dim(), target.dim() - 1)
    source = torch.randn_like(torch.cat([target, target], dim))
    if case.flag():
        index = torch.randint(target.shape[dim], source.shape)
        reduce = partial(torch.scatter_reduce, reduce="prod")
    else:
        index = torch.randint(target.shape[dim], [source.shape[dim]])
        reduce = partial(torch.index_reduce, reduce=case.one_of("prod", "mean", "amax", "amin"))
    return lambda target, source: reduce(target, dim, index, source, include_self=keeps), [target, source]


def running_sums(case):
    values = torch.randn(case.numbers(case.number(0, 3), 0, 11))
    dim = case.number(-1, max(values.dim() - 1, 0))
    return case.one_of(lambda values: values.cumsum(dim), lambda values: values.clone().cumsum_(dim)), [values]


def medians(case):
    values = torch.randint(4, case.numbers(case.number(0, 3), 1, 6)).float()
    values = values.where(torch.rand(values.shape) >= case.one_of(0, 0.2), math.nan)
    dim, keepdim = case.number(-1, max(values.dim() - 1, 0)), case.flag()
    median = case.one_of(torch.median, torch.nanmedian)
    assume(median is torch.median or not values.isnan().all(dim).any())
    return lambda values: median(values, dim, keepdim).values, [values]


def histograms(case):
    values = torch.randn(case.number(0, 40)) * case.one_of(0, 2)
    low, high = case.one_of((0, 0), (-1, 1), (0.5, 4), (2, 2))
    return partial(torch.histc, bins=case.number(1, 9), min=low, max=high), [values]


def weighted_counts(case):
    places, least = torch.randint(6, (case.number(1, 30),)), case.number(0, 9)
    return lambda weights: places.bincount(weights, least).to(weights.dtype), [torch.randn(len(places))]


# With the number of derivatives that torch's own kernels have, and their dtypes.
FAMILIES = {
    sampling: (2 if torch.__version__ >= "2.13" else 1, TOLERANCES),
    **dict.fromkeys((interpolation, adaptive_pooling, unpooling), (2, TOLERANCES)),
    **dict.fromkeys((padding, pixel_loss, running_sums, medians), (2, TOLERANCES)),
    **dict.fromkeys((pooling_in_3d, fractional_pooling, putting), (2, FULL)),
    **dict.fromkeys((ctc, reducing), (1, FULL)),
    embedding_bags: (1, TOLERANCES),
    histograms: (0, FULL),
    weighted_counts: (0, TOLERANCES),
}


def derivatives(function, inputs, order, rounding):
    """The value, its gradient in a random direction, and for `order` 2 the gradient of that."""
    generator = torch.Generator(inputs[0].device).manual_seed(0)
    inputs = [each.detach().requires_grad_(order > 0) for each in inputs]
    found = outputs = [function(*inputs)]
    for remaining in reversed(range(order)):
        if not (outputs := [each for each in outputs if each is not None and each.requires_grad]):
            break
        pulls = [torch.randn(each.shape, generator=generator).to(rounding).to(each.dtype) for each in outputs]
        inputs += [each.requires_grad_() for each in pulls] if remaining else []
        outputs = torch.autograd.grad(outputs, inputs, pulls, create_graph=bool(remaining), allow_unused=True)
        found = [*found, *outputs]
    return [each for each in found if each is not None]


def assert_close(found, expected, dtype):
    for mine, torchs in zip(found, expected, strict=True):
        tolerance = TOLERANCES[dtype] * max([1, *torchs.detach().nan_to_num(0, 0, 0).abs().flatten().tolist()])
        torch.testing.assert_close(mine, torchs, rtol=0, atol=tolerance, equal_nan=True)


def for_cases(count, check):
    options = settings(max_examples=count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    options(given(st.data())(lambda data: check(Case(data))))()
