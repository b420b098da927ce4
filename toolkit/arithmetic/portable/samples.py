"""A small use of each portable operation, as a model would make it. hashes.json has the bits that each must give.

They also cover what is not ours to fix, and could change with torch: its gradients' formulas, and how it puts layers
and optimizers together. `t(*shape)` is an input between -2 and 2, whose gradient counts too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, linalg, nn, optim
from torch.nn import functional as f
from torch.nn.utils.rnn import pack_padded_sequence

from toolkit.system.operators import inner_operator

Sample = Callable[[Any], Any]


def _each(owner: Any, names: str, sample: Callable[[Any, Any], Any]) -> dict[str, Sample]:
    return {name: partial(sample, getattr(owner, name)) for name in names.split()}


def _picks(t: Any, count: int, *shape: int) -> Tensor:
    picks: Tensor = ((t(*shape).detach() + 2) * (count / 4.01)).long()
    return picks


def _call(module: nn.Module, t: Any, *inputs: Any) -> Any:
    return torch.func.functional_call(
        module, {name: t(*each.shape) for name, each in module.named_parameters()}, inputs
    )


def _recurrent(kind: Callable[..., nn.Module], t: Any, **options: Any) -> Any:
    packed = pack_padded_sequence(t(3, 2, 3), [3, 2])
    outputs, state = _call(kind(3, 4, bidirectional=True, device="meta", **options), t, packed)
    return outputs.data, state, _call(kind(3, 4, 2, batch_first=True, device="meta", **options), t, t(2, 2, 3))


def _optimized(kind: Any, t: Any, **options: Any) -> Tensor:
    weight = t(4, 5).detach().clone()
    optimizer = kind([weight], lr=0.1, **options)
    for _ in range(2):
        weight.grad = t(4, 5).detach()
        optimizer.step()
    return weight  # type: ignore[no-any-return]


def _clipped(t: Any) -> Any:
    weights = [t(3, 7).detach(), t(9).detach()]
    for each in weights:
        each.grad = each.clone()
    return nn.utils.clip_grad_norm_(weights, 1.0), [each.grad for each in weights]


def _batch_norm(t: Any) -> Any:
    mean, variance = t(3).detach().clone(), t(3).detach() + 3
    trained = f.batch_norm(t(4, 3, 5), mean, variance, t(3), t(3), training=True)
    return trained, f.batch_norm(t(4, 3), mean.clone(), variance.clone(), t(3), t(3)), mean, variance


def _positive_definite(t: Any) -> Tensor:
    root: Tensor = t(2, 3, 5)
    return root @ root.mT + torch.eye(3, device=root.device)


def _ties(t: Any) -> Tensor:
    return (t(3, 9) * 1.5).detach().round()  # type: ignore[no-any-return]


_ELEMENTS: dict[str, Sample] = {
    "add": lambda t: (t(9).add(t(9), alpha=0.3), t(9).sub(t(9), alpha=0.7), torch.rsub(t(9), t(9), alpha=0.3)),
    "divide": lambda t: (t(9) / 3, t(9) / (t(9) + 3), 2 / (t(9) + 3), t(9).detach() // 0.3, t(9) % 0.3),
    "lerp": lambda t: (t(9).lerp(t(9), 0.3), t(9).lerp(t(9), 0.8), t(9).lerp(t(9), t(9))),
    "addcmul": lambda t: (t(9).addcmul(t(9), t(9), value=0.3), t(9).addcdiv(t(9), t(9) + 3, value=0.3)),
    "clamp": lambda t: (t(9).clamp(-1, 1), t(9).clamp_min(0), t(9).clamp_max(t(9)), t(9).abs(), t(9).round(decimals=1)),
    "arange": lambda t: torch.arange(0.3, 1.7, 0.11, device=t(1).device),
    **_each(torch, "linspace logspace", lambda op, t: op(0.3, 1.7, 4, device=t(1).device)),
    "pow": lambda t: [*((t(9) + 2.1) ** each for each in (2, 3, 0.5, -0.5, -2, 1.7, t(9))), 10000 ** t(9)],
    "ldexp": lambda t: torch.ldexp(t(9).detach(), _picks(t, 5, 9)),
    "logit": lambda t: torch.logit(t(9) / 3 + 0.5, 0.01),
    "xlogy": lambda t: torch.xlogy(t(9), t(9) + 2.1),
    **_each(torch, "maximum minimum fmax fmin atan2 hypot logaddexp", lambda op, t: op(t(9), t(9))),
    **_each(torch, "exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh erf erfc sigmoid", lambda op, t: op(t(9))),
    **_each(torch, "log log2 log10 log1p sqrt rsqrt acosh", lambda op, t: op(t(9) + 3.1)),
    **_each(torch, "asin acos atanh", lambda op, t: op(t(9) * 0.45)),
    "gamma functions": lambda t: ((t(2) + 2.1).lgamma(), (t(2) * 0.45).erfinv()),
    "special": lambda t: (t(9).sinc(), torch.special.entr(t(9) + 2.1), torch.special.xlog1py(t(9), t(9) + 2)),
    "digamma": lambda t: (t(1) + 12).digamma(),
    "float64": lambda t: (t(2).double().tanh(), (t(9).double() + 2).sqrt(), t(3, 9).double() @ t(9, 2).double() / 3),
    "float64 series": lambda t: (t(9).double().exp().add(1).log() * 3).sin(),
    **_each(f, "relu relu6 leaky_relu elu celu selu gelu silu mish softplus logsigmoid", lambda op, t: op(t(9) * 2)),
    **_each(f, "hardtanh hardsigmoid hardswish hardshrink softshrink softsign glu", lambda op, t: op(t(10) * 2)),
    "gelu by tanh": lambda t: f.gelu(t(9) * 2, approximate="tanh"),
    "prelu": lambda t: f.prelu(t(2, 3, 4), t(3)),
}
_SUMS: dict[str, Sample] = {
    **_each(torch, "sum mean nansum var std var_mean std_mean amax amin", lambda op, t: (op(t(41)), op(t(3, 7), 1))),
    **_each(torch, "cumsum cumprod logcumsumexp logsumexp prod softmax log_softmax", lambda op, t: op(t(3, 7), 1)),
    "long sum": lambda t: t(3, 7, 801).sum((0, 2)),
    "norms": lambda t: [linalg.vector_norm(t(3, 7), each, 1) for each in (0, 1, 2, 3, torch.inf)],
    "normalize": lambda t: (f.normalize(t(3, 7)), f.cosine_similarity(t(3, 7), t(3, 7)), t(3, 7).renorm(2, 0, 1)),
    **_each(torch, "cov corrcoef nanmean", lambda op, t: op(t(3, 9))),
    "diff": lambda t: (t(3, 9).diff(), t(5).diff(2, append=t(2))),
    **_each(torch, "trapezoid cumulative_trapezoid kron inner pairwise_distance", lambda op, t: op(t(2, 5), t(2, 5))),
    "quantile": lambda t: (t(9).quantile(0.3), t(9).nanquantile(0.6)),
    "gradient": lambda t: torch.gradient(t(9), edge_order=2),
    "matrix_power": lambda t: (t(3, 3).matrix_power(5), linalg.multi_dot([t(2, 3), t(3, 4), t(4, 2)])),
    "trace": lambda t: t(5, 5).trace(),
    "ties": lambda t: (_ties(t).max(1), _ties(t).min(1), _ties(t).argmax(1), _ties(t).aminmax(), _ties(t).cummax(1)[0]),
    "sorted": lambda t: (t(3, 9).sort(), t(3, 9).topk(3), t(3, 9).kthvalue(4), t(3, 9).median(1), t(9).nanmedian()),
    "of all": lambda t: (_ties(t).max(), _ties(t).min(), _ties(t).median(), t(9) * 2 ** _picks(t, 5, 9)),
    "sorted ties": lambda t: [each.values for each in (_ties(t).sort(), _ties(t).topk(3), _ties(t).mode())],
    "mm": lambda t: (t(3, 7) @ t(7, 4), t(2, 600) @ t(600, 2), t(2, 3, 7) @ t(2, 7, 4), t(2, 3, 7) @ t(7, 4)),
    "vectors": lambda t: (t(3, 7) @ t(7), t(7) @ t(7), t(3, 4).addr(t(3), t(4)), linalg.cross(t(2, 3), t(2, 3))),
    **_each(torch, "baddbmm addbmm", lambda op, t: op(t(3, 4), t(2, 3, 7), t(2, 7, 4), beta=0.3, alpha=0.7)),
    "einsum": lambda t: torch.einsum("bij,bjk,kl->bil", t(2, 3, 4), t(2, 4, 5), t(5, 2)),
    "cdist": lambda t: (torch.cdist(t(3, 4), t(2, 4)), torch.cdist(t(26, 4), t(2, 4) + 3), torch.pdist(t(3, 4))),
    **_each(linalg, "inv det slogdet cholesky", lambda op, t: op(_positive_definite(t))),
    "solve": lambda t: linalg.solve(_positive_definite(t), t(2, 3, 2)),
    "triangular": lambda t: linalg.solve_triangular(_positive_definite(t).tril(), t(3, 2), upper=False),
    "cholesky_solve": lambda t: t(2, 3, 2).cholesky_solve(linalg.cholesky(_positive_definite(t))),
    "qr": lambda t: linalg.qr(t(5, 3).detach()),
    "matrix_exp": lambda t: linalg.matrix_exp(t(3, 3).detach() / 8),
}
_INDEXING: dict[str, Sample] = {
    "index": lambda t: (t(4, 3)[_picks(t, 4, 9)], t(4, 3).index_select(0, _picks(t, 4, 9)), t(9).unfold(0, 4, 2)),
    "gather": lambda t: (t(3, 4).gather(1, _picks(t, 4, 3, 9)), t(9).take(_picks(t, 9, 20))),
    "index_add": lambda t: t(4, 3).index_add(0, _picks(t, 4, 9), t(9, 3), alpha=0.3),
    "one place twice": lambda t: t(4).detach().scatter(0, _picks(t, 4, 9), t(9).detach()),
    "scatter_reduce": lambda t: [t(4).scatter_reduce(0, _picks(t, 4, 9), t(9), each) for each in ("mean", "amax")],
    "index_reduce": lambda t: t(4, 3).index_reduce(0, _picks(t, 4, 9), t(9, 3), "mean", include_self=False),
    "counts": lambda t: (t(30).detach().histc(5, -2, 2), _picks(t, 4, 20).bincount(t(20).detach())),
    "embedding": lambda t: f.embedding(_picks(t, 4, 9), t(5, 3), padding_idx=1),
    "limited embedding": lambda t: f.embedding(_picks(t, 4, 9), t(5, 3).detach().clone(), max_norm=1.0),
    "embedding_bag": lambda t: [f.embedding_bag(_picks(t, 9, 2, 4), t(9, 3), mode=each) for each in ("sum", "mean")],
    "fold": lambda t: f.fold(f.unfold(t(1, 2, 4, 4), 3, padding=1) * t(18, 1), (4, 4), 3, padding=1),
}
_LAYERS: dict[str, Sample] = {
    "linear": lambda t: (f.linear(t(3, 2, 7).transpose(0, 1), t(4, 7), t(4)), f.bilinear(t(2, 3), t(2, 4), t(2, 3, 4))),
    "conv1d": lambda t: f.conv1d(t(2, 4, 9), t(6, 2, 3), t(6), padding=2, dilation=2, groups=2),
    "conv2d": lambda t: (f.conv2d(t(2, 3, 5, 5), t(4, 3, 3, 3), t(4), 2, 1), f.conv2d(t(2, 3, 4, 4), t(4, 3, 1, 1))),
    "conv3d": lambda t: f.conv3d(t(1, 2, 3, 3, 3), t(2, 2, 2, 2, 2)),
    "conv_transpose2d": lambda t: f.conv_transpose2d(t(2, 4, 3, 3), t(4, 1, 3, 3), t(2), 2, 1, 1, groups=2),
    "with a wide output padding": lambda t: f.conv_transpose1d(t(2, 2, 4), t(2, 3, 3), output_padding=1, dilation=2),
    "batch_norm": _batch_norm,
    "layer_norm": lambda t: (f.layer_norm(t(2, 3, 7), [7], t(7), t(7)), f.rms_norm(t(3, 7), [7], t(7), 1e-6)),
    "group_norm": lambda t: (f.group_norm(t(2, 4, 5), 2, t(4), t(4)), f.instance_norm(t(2, 3, 5))),
    "weight_norm": lambda t: inner_operator("weight_norm")(t(3, 7), t(3, 1)),
    "attention": lambda t: (
        f.scaled_dot_product_attention(t(1, 2, 5, 4), t(1, 2, 5, 4), t(1, 2, 5, 4), is_causal=True),
        f.scaled_dot_product_attention(t(1, 4, 3, 4), t(1, 2, 5, 4), t(1, 2, 5, 4), t(3, 5) > -1, enable_gqa=True),
    ),
    "lstm": partial(_recurrent, nn.LSTM, proj_size=2),
    "gru": partial(_recurrent, nn.GRU),
    "rnn": partial(_recurrent, nn.RNN, bias=False),
    **_each(nn, "LSTMCell GRUCell RNNCell", lambda kind, t: _call(kind(3, 4, device="meta"), t, t(2, 3))),
    **_each(f, "max_pool2d avg_pool2d", lambda op, t: op(t(1, 2, 5, 6), 3, 2, 1, ceil_mode=True)),
    **_each(f, "max_pool3d avg_pool3d", lambda op, t: op(t(1, 1, 3, 3, 3), 2, 1)),
    **_each(f, "adaptive_max_pool2d adaptive_avg_pool2d", lambda op, t: op(t(1, 2, 5, 7), 3)),
    **_each(f, "adaptive_max_pool3d adaptive_avg_pool3d", lambda op, t: op(t(1, 1, 3, 3, 3), 2)),
    "pad": lambda t: [f.pad(t(1, 2, 3, 4), (2, 1, 0, 2), each) for each in ("reflect", "replicate", "circular")],
    "interpolate": lambda t: [
        f.interpolate(t(1, 2, 3, 4), (5, 7), mode=each) for each in ("nearest", "nearest-exact", "bilinear", "bicubic")
    ],
    "antialias": lambda t: [
        f.interpolate(t(1, 1, 7, 8), 3, mode=each, antialias=True) for each in ("bilinear", "bicubic")
    ],
    "grid_sample": lambda t: f.grid_sample(
        t(1, 2, 4, 5), f.affine_grid(t(1, 2, 3) / 2, [1, 2, 3, 3], align_corners=False), align_corners=False
    ),
    **_each(f, "mse_loss l1_loss smooth_l1_loss huber_loss", lambda op, t: op(t(3, 7), t(3, 7))),
    "soft_margin_loss": lambda t: f.soft_margin_loss(t(9), t(9).detach().sign()),
    "cross_entropy": lambda t: (
        f.cross_entropy(t(7, 5), _picks(t, 4, 7) * 2 % 5, t(5).detach() + 3, ignore_index=3, label_smoothing=0.1),
        f.cross_entropy(t(2, 4, 3, 3), _picks(t, 4, 2, 3, 3), reduction="none"),
    ),
    **_each(f, "cosine_embedding_loss", lambda op, t: op(t(4, 7), t(4, 7), t(4).detach().sign())),
    **_each(f, "margin_ranking_loss", lambda op, t: op(t(9), t(9), t(9).detach().sign())),
    **_each(f, "hinge_embedding_loss", lambda op, t: op(t(9), t(9).detach().sign())),
    **_each(f, "triplet_margin_loss", lambda op, t: op(t(4, 7), t(4, 7), t(4, 7), swap=True)),
    **_each(f, "poisson_nll_loss", lambda op, t: op(t(9), t(9) + 2.1, full=True)),
    "soft targets": lambda t: f.cross_entropy(t(7, 5), t(7, 5).softmax(1), label_smoothing=0.1),
    "kl_div": lambda t: f.kl_div(t(3, 7).log_softmax(1), t(3, 7).softmax(1), reduction="batchmean"),
    "binary_cross_entropy": lambda t: f.binary_cross_entropy(t(9).sigmoid(), t(9).detach().sigmoid()),
    "of logits": lambda t: f.binary_cross_entropy_with_logits(t(9), (t(9) > 0) * 1.0, pos_weight=t(9).detach() + 3),
    "ctc_loss": lambda t: f.ctc_loss(
        t(5, 2, 4).log_softmax(2), _picks(t, 3, 2, 2) + 1, *torch.tensor([[5, 4], [2, 1]], device="cpu")
    ),
    "clip_grad_norm_": _clipped,
    **_each(optim, "SGD Adam AdamW RMSprop Adagrad Adamax NAdam RAdam", partial(_optimized, weight_decay=0.1)),
    "fused": lambda t: [
        _optimized(optim.Adam, t, fused=True, weight_decay=0.1, amsgrad=True),
        _optimized(optim.AdamW, t, fused=True),
        _optimized(optim.SGD, t, fused=True, momentum=0.9, nesterov=True),
    ],
    "foreach": partial(_optimized, optim.AdamW, foreach=True),
}
# Those that give torch's own results, up to rounding.
CALCULATIONS = _ELEMENTS | _SUMS | _INDEXING | _LAYERS
# Those that draw from torch's default generator.
DRAWS: dict[str, Sample] = {
    **_each(torch, "rand_like randn_like", lambda op, t: op(t(9))),
    **_each(Tensor, "exponential_ log_normal_ cauchy_ random_", lambda op, t: op(t(9).detach())),
    **_each(nn.init, "kaiming_uniform_ xavier_normal_ trunc_normal_ orthogonal_", lambda op, t: op(t(3, 4).detach())),
    "geometric_": lambda t: t(9).detach().geometric_(0.3),
    "whole numbers": lambda t: (torch.randint_like(_picks(t, 2, 9), 3, 99), torch.randperm(9, device=t(1).device)),
    "normal": lambda t: torch.normal(t(9), t(9) + 3),
    "bernoulli": lambda t: (t(9).sigmoid().bernoulli(), torch.bernoulli(t(9).detach().sigmoid(), out=t(9).detach())),
    "gamma": lambda t: torch.distributions.Gamma(t(9).detach() + 2.1, 1.0).sample(),
    "dropout": lambda t: (f.dropout(t(30), 0.3), f.dropout2d(t(2, 5, 1, 2), 0.3), f.alpha_dropout(t(9), 0.3, True)),
    "multinomial": lambda t: (torch.multinomial(t(2, 9).relu() + 0.1, 3), torch.multinomial(t(9).exp(), 5, True)),
    "dirichlet": lambda t: torch.distributions.Dirichlet(t(2, 3).detach() + 2.1).sample(),
}
