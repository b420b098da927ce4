"""pack.json, an archive's list of what else it holds. The rest is laid out as a run folder."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, NonNegativeInt, StringConstraints

INDEX = "pack.json"
REQUIREMENTS = "requirements.txt"
# The folder from which the packed toolkit can be imported.
CODE_FOLDER = "toolkit-code"
ARCHIVE_FORMAT = 1


def _inside(name: str) -> str:
    if "\0" in name or {"", ".", ".."} & {*name.split("/")}:
        raise ValueError(f"{name!r} leads outside the archive's folder")
    return name


Name = Annotated[str, AfterValidator(_inside)]
# It goes on pip's command line, so it can be no option, path or URL.
Word = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+!-]*$")]


class File(BaseModel):
    size: NonNegativeInt
    sha256: str
    # Checkpoints share their frozen weights. Such a file is stored once, under this name.
    same_as: Name | None = None


class Requirements(BaseModel):
    packages: dict[Word, Word]
    # Those that were installed from a folder or a repository. An index may have a stranger's package of that name.
    local: dict[Word, Word]


class Index(BaseModel):
    format: int
    requirements: Requirements
    # The files that hold placeholders.
    scrubbed: list[Name]
    files: dict[Name, File]
