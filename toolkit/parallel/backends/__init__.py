"""A backend owns one learner's update and the state behind it."""

from toolkit.parallel.backends.base import Backend
from toolkit.parallel.backends.ddp import DdpBackend
from toolkit.parallel.backends.exact import ExactBackend
from toolkit.parallel.backends.fsdp import FsdpBackend
from toolkit.protocol.job import Job


def backend_of(job: Job) -> type[Backend]:
    name = job.keys.backend
    if name == "deepspeed":
        from toolkit.parallel.deepspeed import deepspeed_backend_of

        return deepspeed_backend_of(job.keys.deepspeed)
    if name == "fsdp" and job.world_size > 1:  # one rank has nobody to share with
        return FsdpBackend
    return DdpBackend if name == "ddp" else ExactBackend
