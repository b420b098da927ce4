"""All that the page says about one run."""

import shlex
from dataclasses import dataclass

from toolkit.config.keys import Config, flatten
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder
from toolkit.record.metrics import last_step
from toolkit.record.performance import performance_file
from toolkit.record.provenance.data import notes_of
from toolkit.record.provenance.data_file import Files, read_hashes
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
    seed: int
    last_step: int
    config: Config
    # The hashes of the code that ran and of the data, by their names.
    inputs: dict[str, str]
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
        machine, keys = read_provenance(folder), folder.read_keys()
        measured = read_curves(performance_file(folder))
        source = read_json(folder.source_index)["files"] if folder.source_index.exists() else {}
        data = read_hashes(folder)
        return Entry(
            about=about,
            project=folder.read_manifest().project,
            function=keys.entry,
            seed=keys.seed,
            last_step=last_step(folder.metrics),
            config=flatten(about.config),
            inputs=_inputs(folder, source, data),
            provenance=_provenance(about, machine, source, data),
            packages=machine["packages"],
            reproduce=shlex.join(["toolkit", "reproduce", f"./{path}" if path.startswith("-") else path]),
            curves=read_curves(folder.metrics),
            performance={
                title: measured[name].without_first() for name, title in _PERFORMANCE.items() if name in measured
            },
            pictures=pictures,
            picture_count=picture_count,
        )


def _inputs(folder: RunFolder, source: dict[str, str], data: dict[str, Files]) -> dict[str, str]:
    ran = read_json(notes_of(folder)).get("code") if notes_of(folder).exists() else None
    code = {name: source[name] for name in ran or source if name.endswith(".py") and name in source}
    return code | {f"{label}/{name}": each["sha256"] for label, files in data.items() for name, each in files.items()}


def _provenance(about: Summary, machine: Provenance, source: dict[str, str], data: dict[str, Files]) -> dict[str, str]:
    hardware, git, image = machine["hardware"], machine["git"], machine["image"]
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
