"""The real DeepSpeed engine behind a learner."""

from toolkit.config.keys import deepspeed_stage
from toolkit.config.toolkit_keys import DeepSpeedKeys
from toolkit.parallel.backends.base import Backend
from toolkit.parallel.deepspeed.stage_one import StageOneBackend
from toolkit.parallel.deepspeed.stage_three import StageThreeBackend
from toolkit.parallel.deepspeed.stage_two import StageTwoBackend


def deepspeed_backend_of(keys: DeepSpeedKeys) -> type[Backend]:
    by_stage = (StageOneBackend, StageOneBackend, StageTwoBackend, StageThreeBackend)
    return by_stage[deepspeed_stage(keys)]
