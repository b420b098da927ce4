"""The real DeepSpeed engine behind a learner."""

from toolkit.config.keys import deepspeed_stage
from toolkit.deepspeed.backend.ordered import OrderedBackend
from toolkit.deepspeed.backend.sharded import ShardedGradientsBackend
from toolkit.deepspeed.backend.sharded_weights import ShardedWeightsBackend
from toolkit.runtime.update.backends.base import Backend, Parts


def make_deepspeed_backend(parts: Parts) -> Backend:
    by_stage = (OrderedBackend, OrderedBackend, ShardedGradientsBackend, ShardedWeightsBackend)
    return by_stage[deepspeed_stage(parts.context.job.config)](parts)
