"""The real DeepSpeed engine behind a learner."""

from toolkit.config.keys import deepspeed_stage
from toolkit.config.toolkit_keys import DeepSpeedKeys
from toolkit.parallel.backends.base import Backend
from toolkit.parallel.deepspeed.ordered import OrderedBackend
from toolkit.parallel.deepspeed.sharded import ShardedGradientsBackend
from toolkit.parallel.deepspeed.sharded_weights import ShardedWeightsBackend


def deepspeed_backend_of(keys: DeepSpeedKeys) -> type[Backend]:
    by_stage = (OrderedBackend, OrderedBackend, ShardedGradientsBackend, ShardedWeightsBackend)
    return by_stage[deepspeed_stage(keys)]
