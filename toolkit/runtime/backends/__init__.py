"""A backend owns one learner's update and the state behind it."""

from toolkit.runtime.backends.base import Backend, Parts


def make_backend(parts: Parts) -> Backend:
    name = parts.context.job.config["backend"]
    if name == "deepspeed":
        from toolkit.runtime.backends.deepspeed import make_deepspeed_backend

        return make_deepspeed_backend(parts)
    from toolkit.runtime.backends.ddp import DdpBackend
    from toolkit.runtime.backends.exact import ExactBackend

    return DdpBackend(parts) if name == "ddp" else ExactBackend(parts)
