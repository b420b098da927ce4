"""What provenance/attempt-N.json holds, and its reader."""

from typing import NotRequired, cast

from typing_extensions import TypedDict  # pydantic cannot read typing's own before Python 3.12

from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder


class Versions(TypedDict):
    python: str
    toolkit: str
    numerics: int
    torch: str
    cuda: str | None
    # Rank 0 adds these, since only torch knows them.
    cudnn: NotRequired[int | str | None]
    nccl: NotRequired[str | None]


class Hardware(TypedDict):
    platform: str
    cpu: str
    cpu_instructions: list[str]
    cores: int
    memory_bytes: int
    gpus: list[str]
    nvidia_driver: str | None


class Image(TypedDict):
    """Our own images add what they were built from."""

    name: str | None
    id: str | None


class Git(TypedDict):
    commit: str | None
    branch: str | None
    remote: str | None
    dirty: bool
    status: list[str]


class Provenance(TypedDict):
    device: str
    versions: Versions
    hardware: Hardware
    image: Image | None
    git: Git | None
    environment: dict[str, str]
    packages: dict[str, str]
    # The first release recorded neither these nor the hash of toolkit's own code.
    local_packages: NotRequired[list[str]]
    toolkit_sha256: NotRequired[str]


def read_provenance(folder: RunFolder, attempt: int | None = None) -> Provenance:
    """Of the last attempt, unless one is given. Keys that a later release added are kept."""
    from pydantic import TypeAdapter, ValidationError  # it takes longer to import than most commands take to run

    path = folder.provenance(attempt or len(folder.read_manifest().attempts))
    content = read_json(path)
    try:
        TypeAdapter(Provenance).validate_python(content, strict=True)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc'])) or 'the file'}: {each['msg']}" for each in error.errors())
        raise ToolkitError(f"{path} is damaged ({abbreviate(faults, 3)}). Restore it from a copy of the run.") from None
    return cast(Provenance, content)
