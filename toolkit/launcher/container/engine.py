"""Reach the Docker engine, and turn its refusals into messages that name a remedy."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from docker.client import DockerClient
    from docker.models.images import Image

NO_NVIDIA_RUNTIME = "The Docker engine has no NVIDIA runtime. Install the NVIDIA Container Toolkit"
# What engines old and new say when GPUs are asked for and they have no way to give any.
_NO_GPU_DRIVER = ("could not select device driver", "failed to discover GPU vendor")


@contextmanager
def connected() -> Iterator["DockerClient"]:
    # A folder named docker on the path would pass for the package.
    if find_spec("docker") is None or find_spec("docker.errors") is None:
        raise ToolkitError("The Docker SDK is not installed. Install it with: pip install docker")
    from docker.client import DockerClient
    from docker.errors import APIError, DockerException
    from requests import RequestException

    address = os.environ.get("DOCKER_HOST") or "its default socket"
    try:
        client = DockerClient.from_env()
    except DockerException as error:
        if _caused_by(error, PermissionError):
            raise ToolkitError(
                f"This user may not use the Docker engine at {address}. Join the docker group and log in again."
            ) from None
        raise ToolkitError(f"No Docker engine answers at {address}. Start one, or set DOCKER_HOST.") from None
    with closing(client):
        try:
            yield client
        except APIError as error:
            raise ToolkitError(_explain(str(error.explanation))) from None
        except RequestException:
            raise ToolkitError(f"The Docker engine at {address} stopped answering. Check that it runs.") from None


def find_image(client: "DockerClient", name: str) -> "Image":
    """Never pulls: a registry's image with the name of a local build would be a stranger's."""
    from docker.errors import APIError, NullResource

    try:
        return client.images.get(name)
    except (APIError, NullResource):
        raise ToolkitError(
            f"The Docker engine has no image '{name}'. Check the name with docker images, "
            "build it (make build, for toolkit's own), or fetch it with docker pull."
        ) from None


def has_nvidia_support(info: dict[str, Any]) -> bool:
    """The toolkit registers a runtime or CDI devices; with neither, the engine still finds its hook on the PATH."""
    names = [*info.get("Runtimes", {}), *(device["ID"] for device in info.get("DiscoveredDevices") or [])]
    return any(name.startswith("nvidia") for name in names) or bool(shutil.which("nvidia-container-runtime-hook"))


def is_rootless(info: dict[str, Any]) -> bool:
    return "name=rootless" in (info.get("SecurityOptions") or [])


def _caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    return error is not None and (isinstance(error, kind) or _caused_by(error.__cause__ or error.__context__, kind))


def _explain(refusal: str) -> str:
    if any(words in refusal for words in _NO_GPU_DRIVER):
        return f"{NO_NVIDIA_RUNTIME}, or pass device=cpu."
    if "nvidia-container-cli" in refusal:
        cause = refusal.rpartition("nvidia-container-cli: ")[2].strip()
        return f"NVIDIA's runtime cannot give the container a GPU ({cause}). Check nvidia-smi, or pass device=cpu."
    return f"The Docker engine refused: {refusal}"
