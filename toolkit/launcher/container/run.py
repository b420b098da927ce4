"""Run a toolkit command in an image, on this folder's project, as if it ran here."""

import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.config.compose import Experiment
from toolkit.errors import ToolkitError
from toolkit.launcher.container import engine
from toolkit.launcher.container.mounts import mounts_for, uses_a_store
from toolkit.launcher.stopping import handling_stop_signals
from toolkit.record.provenance.image import ID_VARIABLE, NAME_VARIABLE
from toolkit.record.provenance.machine import AFFECTS_BITS, user_name

if TYPE_CHECKING:
    from docker.models.containers import Container
    from docker.models.images import Image

_CACHE_VOLUME = "toolkit-cache"
# As in docker/flavors.yml.
_ULIMITS = {"memlock": -1, "stack": 67108864}
# Variables that name the host's folders would mean nothing inside.
_PASSED_ON = re.compile(
    r"CUDA_VISIBLE_DEVICES|HF_TOKEN|HF_ENDPOINT|(HF_HUB|NCCL|WANDB)_\w+(?<!_CACHE)(?<!_DIR)(?<!_FILE)(?<!_HOME)(?<!_PATH)"
)
_READ_BY_CONFIG = re.compile(r"oc\.env:\s*['\"]?(\w+)")
_EXIT_NO_SUCH_COMMAND = 127


def train_in_image(name: str, experiment: Experiment, arguments: list[str]) -> int:
    """`arguments` are those of `toolkit train` that gave `experiment`. Returns the container's exit code."""
    if "--debug" in arguments:
        raise ToolkitError("--debug needs a terminal, which --image has not. Run it in the image's shell: make shell.")
    return run_in_image(name, experiment, ["train", *arguments])


def run_in_image(name: str, experiment: Experiment, arguments: list[str]) -> int:
    """Run `toolkit` with `arguments`, given the folders, variables and GPUs that `experiment` needs."""
    with engine.connected() as client:
        image, info = engine.find_image(client, name), client.info()
        on_gpus = _wants_gpus(experiment.keys.device, image, info)
        container = client.containers.create(
            str(image.id),
            # With device=auto, a container that lost its GPUs would go on with the CPU.
            ["toolkit", *arguments, *(["device=cuda"] if on_gpus and arguments[0] == "train" else [])],
            environment=_environment(experiment, arguments) | {NAME_VARIABLE: name, ID_VARIABLE: str(image.id)},
            **_resources(info, on_gpus),
            **_file_system(experiment, info),
        )
        try:
            code = _run(container)
        finally:
            container.remove(force=True)
    if code == _EXIT_NO_SUCH_COMMAND:
        raise ToolkitError(f"The image '{name}' has no toolkit command. Install toolkit in it, or build it on ours.")
    return code


def _wants_gpus(device: str, image: "Image", info: dict[str, Any]) -> bool:
    if device != "auto":
        return device == "cuda"
    flavor = image.labels.get("toolkit.flavor")
    return flavor == "cuda" if flavor else engine.has_nvidia_support(info)


def _environment(experiment: Experiment, arguments: list[str]) -> dict[str, str]:
    """Only what the config reads or the libraries need: the rest of the environment may be private."""
    files = (path.read_text(encoding="utf-8") for path in experiment.files.values())
    texts = [*arguments, json.dumps(experiment.config), *files]
    read = set(_READ_BY_CONFIG.findall("\n".join(texts)))
    if uses_a_store(experiment.config):
        read |= {name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))}
    passed = (name for name in os.environ if name in read or _PASSED_ON.fullmatch(name) or AFFECTS_BITS.fullmatch(name))
    return {name: os.environ[name] for name in passed} | {"HOME": str(Path.home()), "USER": user_name()}


def _resources(info: dict[str, Any], on_gpus: bool) -> dict[str, Any]:
    from docker.types import DeviceRequest, Ulimit

    # Only NCCL needs them, and a rootless engine may not raise them.
    limits = _ULIMITS if on_gpus and not engine.is_rootless(info) else {}
    return {
        "init": True,
        # Linux's own default.
        "shm_size": info["MemTotal"] // 2,
        "ulimits": [Ulimit(name=name, soft=limit, hard=limit) for name, limit in limits.items()],
        "device_requests": [DeviceRequest(driver="nvidia", count=-1, capabilities=[["gpu"]])] if on_gpus else [],
    }


def _file_system(experiment: Experiment, info: dict[str, Any]) -> dict[str, Any]:
    from docker.types import Mount

    project, home = Path.cwd(), Path.home()
    mounts = mounts_for(experiment, project)
    binds = [Mount(str(each.target), str(each.source), "bind", each.read_only) for each in mounts]
    # Under a rootless engine, the container's root is the host's user.
    as_self = {"user": f"{os.getuid()}:{os.getgid()}", "group_add": list(map(str, os.getgroups()))}
    return {
        "working_dir": str(project),
        "mounts": [*binds, Mount("/cache", _CACHE_VOLUME)],
        "tmpfs": {} if home in (Path("/"), *(each.target for each in mounts)) else {str(home): "exec,mode=1777"},
        **({"user": "0:0"} if engine.is_rootless(info) else as_self),
    }


def _run(container: "Container") -> int:
    output = container.attach(stream=True, demux=True)
    with _started_with_our_signals(container), contextlib.closing(output):
        for stdout, stderr in output:
            stream = sys.stdout if stdout else sys.stderr
            # A closed terminal never stops a run.
            with contextlib.suppress(OSError):
                stream.buffer.write(stdout or stderr or b"")
                stream.buffer.flush()
        return int(container.wait()["StatusCode"])


@contextlib.contextmanager
def _started_with_our_signals(container: "Container") -> Iterator[None]:
    from docker.errors import APIError

    def pass_on(number: int, frame: object) -> None:
        with contextlib.suppress(APIError):  # it has just ended
            container.kill(number)

    with handling_stop_signals(pass_on) as handled:
        # Held back until there is a process to pass them to.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        try:
            container.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield
