"""All that the page says about one run."""

import shlex
from dataclasses import dataclass

from toolkit.config.keys import Config, flatten
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import last_step
from toolkit.record.performance import performance_file
from toolkit.record.provenance.data_file import read_hashes
from toolkit.record.provenance.schema import Git, Provenance, read_provenance
from toolkit.record.summary import Summary, reading
from toolkit.report.curves import Curve, read_curves
from toolkit.report.gallery import Key, Picture, choose_pictures

_PERFORMANCE = {
    "step_seconds": "step time, in seconds",
    "samples_per_second": "samples a second",
    "data_wait_seconds": "wait for data, in seconds a step",
    "peak_memory_gib": "peak memory, in GiB",
}


@dataclass(frozen=True)
class Entry:
    about: Summary
    project: str
    function: str
    last_step: int
    config: Config
    provenance: dict[str, str]
    packages: dict[str, str]
    reproduce: str
    curves: dict[str, Curve]
    performance: dict[str, Curve]
    pictures: dict[Key, Picture]
    picture_count: int


def read_entry(folder: RunFolder, most_pictures: int) -> Entry:
    about = Summary.read(folder)
    pictures, picture_count = choose_pictures(folder, most_pictures)
    path = str(about.path)
    with reading(folder):
        machine = read_provenance(folder)
        measured = read_curves(performance_file(folder))
        return Entry(
            about=about,
            project=folder.read_manifest().project,
            function=folder.read_keys().entry,
            last_step=last_step(folder.metrics),
            config=flatten(about.config),
            provenance=_provenance(about, machine),
            packages=machine["packages"],
            reproduce=shlex.join(["toolkit", "reproduce", f"./{path}" if path.startswith("-") else path]),
            curves=read_curves(folder.metrics),
            performance={
                title: measured[name].without_first() for name, title in _PERFORMANCE.items() if name in measured
            },
            pictures=pictures,
            picture_count=picture_count,
        )


def _provenance(about: Summary, machine: Provenance) -> dict[str, str]:
    folder = about.folder
    hardware, git, image = machine["hardware"], machine["git"], machine["image"]
    source = read_json(folder.source_index)["files"] if folder.source_index.exists() else {}
    data = read_hashes(folder)
    gpus = [f"{hardware['gpus'].count(name)} x {name}" for name in dict.fromkeys(hardware["gpus"])]
    facts = {
        "Folder": str(about.path),
        "Digest": about.digest,
        "Checkpoints": ", ".join(
            f"{step} (best)" if step == about.best_checkpoint else str(step) for step in about.checkpoints
        ),
        "Source": f"{_files(len(source))} copied",
        "Git": git and _describe_git(git),
        "Data": ", ".join(f"{label} ({_files(len(files))})" for label, files in data.items()),
        "Versions": ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version),
        "Image": image and " ".join(filter(None, (image["name"], image["id"]))),
        "Hardware": ", ".join([*gpus, hardware["cpu"], f"{hardware['memory_bytes'] / 2**30:.0f} GiB"]),
        "System": hardware["platform"],
        "Environment": " ".join(f"{name}={value}" for name, value in machine["environment"].items()),
    }
    return {label: text for label, text in facts.items() if text}


def _describe_git(git: Git) -> str:
    branch = f" on {git['branch']}" if git["branch"] else ""
    return f"{git['commit'] or 'no commit'}{branch}{', with uncommitted changes' if git['dirty'] else ''}"


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count:,} files"
