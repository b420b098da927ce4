"""A backend owns one learner's update and the state behind it."""

from toolkit.protocol.job import Job
from toolkit.runtime.toolkit_keys import toolkit_keys
from toolkit.runtime.update.backends.base import Backend
from toolkit.runtime.update.backends.ddp import DdpBackend
from toolkit.runtime.update.backends.exact import ExactBackend
from toolkit.runtime.update.backends.fsdp import FsdpBackend


def backend_of(job: Job) -> type[Backend]:
    name = toolkit_keys(job.config).backend
    if name == "deepspeed":
        from toolkit.deepspeed.backend import deepspeed_backend_of

        return deepspeed_backend_of(job.config)
    if name == "fsdp" and job.world_size > 1:  # one rank has nobody to share with
        return FsdpBackend
    return DdpBackend if name == "ddp" else ExactBackend
