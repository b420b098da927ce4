"""A backend owns one learner's update and the state behind it."""

from toolkit.runtime.update.backends.base import Backend, Parts


def make_backend(parts: Parts) -> Backend:
    name = parts.context.job.config["backend"]
    if name == "deepspeed":
        from toolkit.deepspeed.backend import make_deepspeed_backend

        return make_deepspeed_backend(parts)
    if name == "fsdp" and parts.context.world.size > 1:  # one rank has nobody to share with
        from toolkit.runtime.update.backends.fsdp import FsdpBackend

        return FsdpBackend(parts)
    from toolkit.runtime.update.backends.ddp import DdpBackend
    from toolkit.runtime.update.backends.exact import ExactBackend

    return DdpBackend(parts) if name == "ddp" else ExactBackend(parts)
