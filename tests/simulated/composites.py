"""Operations above autograd: autocast with CUDA's rules, and the cells that torch fuses on any accelerator."""

import threading
from functools import partial

import torch
from torch import Tensor

from simulated.kernels import operation_named

_IN_HALF = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution prelu
    addmm addmv addr matmul einsum mm mv linear addbmm baddbmm bmm scaled_dot_product_attention lstm_cell gru_cell"""
_IN_FLOAT = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor softplus layer_norm group_norm cosine_similarity nll_loss nll_loss2d kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss binary_cross_entropy_with_logits cdist logsumexp softmax.int log_softmax.int cumprod cumsum prod
    sum sum.dim_IntList linalg_vector_norm"""
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


class _Casts(threading.local):
    def __init__(self):
        self.of_weights = {}


casts = _Casts()


def autocast_kernels():
    policies = {_IN_HALF: partial(torch.get_autocast_dtype, "sim"), _IN_FLOAT: lambda: torch.float32}
    return {name: partial(_autocast, name, dtype) for names, dtype in policies.items() for name in names.split()}


def fused_cells():
    return {"_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}


def _autocast(name, dtype, /, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST), torch._C.DisableTorchFunction():
        return operation_named(name)(*(_cast(each, dtype()) for each in args), **kwargs)


def _cast(value, dtype):
    if isinstance(value, list):
        return [_cast(each, dtype) for each in value]
    if not (isinstance(value, Tensor) and value.is_sim and value.is_floating_point()):
        return value
    if value.dtype in (dtype, torch.float64):
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    if id(value) not in casts.of_weights:
        casts.of_weights[id(value)] = value, value.to(dtype)
    return casts.of_weights[id(value)][1]


def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden if input_bias is None else inputs + hidden + input_bias + hidden_bias
    entering, forgetting, candidate, leaving = gates.chunk(4, 1)
    cell = forgetting.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
    return leaving.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    (reset, keep, new), (hidden_reset, hidden_keep, hidden_new) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (keep + hidden_keep).sigmoid() * (state - new), inputs
