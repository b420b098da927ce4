"""The real DeepSpeed engine behind a learner."""

from toolkit.config.keys import deepspeed_stage
from toolkit.runtime.backends.base import Backend, Parts
from toolkit.runtime.backends.deepspeed.ordered import OrderedBackend
from toolkit.runtime.backends.deepspeed.sharded import ShardedGradientsBackend, ShardedWeightsBackend


def make_deepspeed_backend(parts: Parts) -> Backend:
    by_stage = (OrderedBackend, OrderedBackend, ShardedGradientsBackend, ShardedWeightsBackend)
    return by_stage[deepspeed_stage(parts.context.job.config)](parts)
