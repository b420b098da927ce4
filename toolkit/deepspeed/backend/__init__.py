"""The real DeepSpeed engine behind a learner."""

from toolkit.config.keys import Config, deepspeed_stage
from toolkit.deepspeed.backend.ordered import OrderedBackend
from toolkit.deepspeed.backend.sharded import ShardedGradientsBackend
from toolkit.deepspeed.backend.sharded_weights import ShardedWeightsBackend
from toolkit.runtime.update.backends.base import Backend


def deepspeed_backend_of(config: Config) -> type[Backend]:
    by_stage = (OrderedBackend, OrderedBackend, ShardedGradientsBackend, ShardedWeightsBackend)
    return by_stage[deepspeed_stage(config)]
