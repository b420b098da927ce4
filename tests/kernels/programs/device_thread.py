"""One micro-batch with a gradient penalty, many times over, with a layer on a device that has an autograd thread."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from toolkit.arithmetic.determinism import set_switches

_setup_privateuseone_for_python_backend("card")


class OnTheCard(torch.Tensor):
    """Holds nothing. Autograd sends the work on its gradient to the card's thread."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (), device="card:0")

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return cls()


class Critic(torch.autograd.Function):
    @staticmethod
    def forward(context, points, weights):
        context.save_for_backward(points, weights)
        return OnTheCard()

    @staticmethod
    def backward(context, _):
        points, weights = context.saved_tensors
        return sum((points * weights * (1 + layer)).cos() for layer in range(5)), None


def gradient(points, weights):
    decay = weights.square().sum() + weights.sin().sum()
    (slopes,) = torch.autograd.grad(Critic.apply(points, weights), points, OnTheCard(), create_graph=True)
    return tuple(torch.autograd.grad(decay + slopes.square().sum(), weights)[0].tolist())


torch.manual_seed(0)
inputs = [torch.randn(64, requires_grad=True) for _ in range(2)]
for _ in range(100):  # the rest of a model, which the card's thread has yet to catch up with
    inputs[0].sin()
print("as torch starts:", min(2, len({gradient(*inputs) for _ in range(20)})), "gradients")
set_switches(kernels=True, tf32=False, cudnn_benchmark=False)
for _ in range(400):
    inputs[0].sin()
print("after the switches:", min(2, len({gradient(*inputs) for _ in range(60)})), "gradients")
