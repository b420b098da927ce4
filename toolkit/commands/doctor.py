"""Check that this machine can train. Each finding that is not in order names its remedy."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit.commands import doctor_versions
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher import infiniband, shared_memory
from toolkit.launcher.container import engine as container_engine
from toolkit.launcher.waiting import waiting
from toolkit.record.find import RUNS
from toolkit.record.provenance import hardware
from toolkit.record.provenance.image import describe_image
from toolkit.record.provenance.machine import packages
from toolkit.record.provenance.source_files import TOOLKIT
from toolkit.system.linux import driver_cuda_version

# A note is about something that is absent, and that training can do without.
OK, NOTE, FAIL = "ok", "note", "fail"
# In a checkout and in the image. A wheel has none.
_REQUIREMENTS = TOOLKIT.parent / "requirements"
_GIGABYTE = 2**30
_LEAST_DISK = _GIGABYTE
_PATIENCE_SECONDS = 180
_ASK_FOR_ARCHITECTURES = """
import json, torch
from toolkit.core.device import visible_cards
cards = {card.name: 10 * card.major + card.minor for card in visible_cards()}
print(json.dumps([cards, torch.get_device_module().get_arch_list() if cards else []]))
"""


@dataclass(frozen=True)
class Finding:
    check: str
    status: str
    text: str


def examine(need_gpu: bool) -> Iterator[Finding]:
    """The quick checks come first."""
    cuda, gpus = hardware.torch_build()["cuda"], hardware.gpus()
    yield check_driver(driver_cuda_version(), cuda, need_gpu)
    yield check_gpus(gpus, need_gpu)
    if cuda and gpus:
        yield _check_kernels()
    yield _check_shared_memory()
    if adapters := infiniband.adapters():
        obstacle = infiniband.obstacle()
        yield Finding("infiniband", NOTE if obstacle else OK, obstacle or f"NCCL can open {', '.join(adapters)}.")
    yield _check_disk()
    yield _check_engine()
    yield check_pins(_REQUIREMENTS, packages())
    yield from _check_loaded_libraries()
    yield from _check_interfaces()
    yield from _check_training(len(gpus) if cuda else 0)


def check_driver(driver_cuda: tuple[int, int] | None, torch_cuda: str | None, need_gpu: bool) -> Finding:
    absent = FAIL if need_gpu else NOTE
    if driver_cuda is None:
        remedy = "For GPUs, install it; a container also needs --gpus all."
        return Finding("driver", absent, f"No NVIDIA driver is loaded. {remedy}")
    offer = f"The driver supports CUDA {driver_cuda[0]}.{driver_cuda[1]}"
    if torch_cuda is None:
        return Finding("driver", absent, f"{offer}, but torch is built without CUDA. For GPUs, install a CUDA build.")
    # Within one major version, an older driver serves a newer CUDA.
    if driver_cuda[0] < int(torch_cuda.partition(".")[0]):
        return Finding("driver", FAIL, f"{offer}, but torch needs {torch_cuda}. Update the NVIDIA driver.")
    return Finding("driver", OK, f"{offer}, and torch needs {torch_cuda}.")


def check_gpus(names: list[str], need_gpu: bool) -> Finding:
    if not names:
        text = "None is visible. If there should be one, check nvidia-smi and CUDA_VISIBLE_DEVICES."
        return Finding("gpus", FAIL if need_gpu else NOTE, text)
    kinds = ", ".join(f"{count} x {name}" for name, count in Counter(names).items())
    if len(set(names)) > 1:
        return Finding("gpus", FAIL, f"{kinds}: kinds round differently. Choose one kind with CUDA_VISIBLE_DEVICES.")
    return Finding("gpus", OK, kinds)


def check_architectures(cards: dict[str, int], built_for: list[str]) -> Finding:
    """`cards` gives each card's compute capability, as 70 for a V100. `built_for` is torch's list, such as sm_75."""
    codes = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for))]
    for name, own in cards.items():
        # A kernel runs on the later cards of its own generation, and PTX ("compute") on all later cards.
        if not any(code <= own and (kind == "compute" or code // 10 == own // 10) for kind, code in codes):
            too_old = all(own < code for _, code in codes)
            remedy = "an older CUDA (CUDA 13 dropped the cards before sm_75)" if too_old else "a newer CUDA"
            return Finding(
                "kernels",
                FAIL,
                f"{name} (sm_{own}) is too {'old' if too_old else 'new'} for this torch, which is built for "
                f"{', '.join(built_for)}. Install a build of torch for {remedy}, or use another card.",
            )
    return Finding("kernels", OK, f"torch has kernels for {', '.join(f'sm_{own}' for own in cards.values())}.")


def check_pins(requirements: Path, installed: dict[str, str]) -> Finding:
    locks = [requirements / name for name in ("common.txt", "cuda.txt")]
    if not all(lock.is_file() for lock in locks):
        return Finding("pins", NOTE, "This toolkit came without its locks. For pinned versions, use the image.")
    pins = doctor_versions.read_pins(locks[0]) | doctor_versions.read_pins(locks[1])
    if wrong := doctor_versions.mismatches(pins, installed):
        return Finding("pins", NOTE, f"{abbreviate(wrong)}. For the tested versions, run make setup or make build.")
    return Finding("pins", OK, f"{len(pins.keys() & installed.keys())} packages are at their locked versions.")


def _check_kernels() -> Finding:
    done = _run_python(["-c", _ASK_FOR_ARCHITECTURES], "the GPUs' kinds")
    cards, built_for = ({}, []) if done.returncode else json.loads(_last_line(done.stdout))
    if not cards:
        return Finding("kernels", FAIL, "torch cannot open the GPUs. Mend the driver first.")
    return check_architectures(cards, built_for)


def _check_shared_memory() -> Finding:
    if shortage := shared_memory.shortage():
        return Finding("shared memory", FAIL, shortage)
    return Finding("shared memory", OK, f"{shared_memory.free_bytes() / _GIGABYTE:.1f} GiB free.")


def _check_disk() -> Finding:
    folder = RUNS.resolve() if RUNS.exists() else Path.cwd()
    if not os.access(folder, os.W_OK):
        return Finding("disk", FAIL, f"{folder} cannot be written. Change its owner, or give run_dir another folder.")
    free = shutil.disk_usage(folder).free
    text = f"{free / _GIGABYTE:.1f} GiB free in {folder}."
    if free < _LEAST_DISK:
        return Finding("disk", FAIL, f"{text} Make room for checkpoints, or put run_dir on another disk.")
    return Finding("disk", OK, text)


def _check_engine() -> Finding:
    if image := describe_image():
        return Finding("engine", OK, f"This is a container of {image['name'] or 'the toolkit image'}.")
    try:
        with container_engine.connected() as client:
            info = client.info()
    except ToolkitError as error:
        return Finding("engine", NOTE, f"{error} Only the image needs it.")
    if container_engine.has_nvidia_support(info):
        return Finding("engine", OK, f"Docker {info['ServerVersion']}, with NVIDIA support.")
    return Finding("engine", NOTE, f"{container_engine.NO_NVIDIA_RUNTIME}, or use FLAVOR=cpu.")


def _check_loaded_libraries() -> Iterator[Finding]:
    done = _run_python([doctor_versions.__file__], "the libraries")
    if done.returncode:
        cause = f"torch or DeepSpeed cannot be imported ({_last_line(done.stderr)})."
        yield Finding("libraries", FAIL, f"{cause} Install them again: make setup.")
        return
    # DeepSpeed logs to stdout.
    loaded = json.loads(_last_line(done.stdout))
    if wrong := doctor_versions.mismatches(packages(), loaded):
        remedy = "Another copy is in the way: look at LD_LIBRARY_PATH, LD_PRELOAD and PYTHONPATH."
        yield Finding("libraries", FAIL, f"As loaded, {'; '.join(wrong)}. {remedy}")
    else:
        yield Finding("libraries", OK, ", ".join(f"{name} {version}" for name, version in loaded.items()))
    if "deepspeed" in loaded:
        yield Finding("deepspeed", OK, f"Version {loaded['deepspeed']} imports.")
    else:
        yield Finding("deepspeed", NOTE, "Not installed. For backend=deepspeed, install toolkit's deepspeed extra.")


def _check_interfaces() -> Iterator[Finding]:
    done = _run_python(["-m", "toolkit.commands.doctor_interfaces"], "the private interfaces")
    if done.returncode:
        yield Finding("interfaces", FAIL, f"They cannot be probed ({_last_line(done.stderr)}). Run make setup.")
        return
    probed = json.loads(_last_line(done.stdout))
    faulty = [each for each in probed if each["fault"]]
    yield Finding("interfaces", OK, f"{len(probed) - len(faulty)} of {len(probed)} private interfaces work.")
    yield from (Finding("interfaces", NOTE if each["is_optional"] else FAIL, each["fault"]) for each in faulty)


def _check_training(gpus: int) -> Iterator[Finding]:
    """Through the launcher itself, so that what passes here is what a run does."""
    # Never two ranks on one card: a run needs no such thing, and a card in exclusive mode refuses it.
    ranks, device, exchange = (gpus, "cuda", "NCCL") if gpus else (2, "cpu", "gloo")
    config = {"entry": "toolkit.commands.doctor_probe.main", "device": device, "nproc": ranks}
    with tempfile.TemporaryDirectory(prefix="toolkit-doctor-") as folder:
        Path(folder, "doctor.json").write_text(json.dumps(config | {"timeout": _PATIENCE_SECONDS / 2}))
        done = _run_python(["-m", "toolkit", "train", "doctor.json", "run_dir=run"], "a short run", folder)
        result = None if done.returncode else json.loads(Path(folder, "run", "result.json").read_text())
    where = f"{ranks} rank{'s' * (ranks > 1)} ({device}, {exchange})"
    if result is None:
        yield Finding("collective", FAIL, f"A run on {where} failed. {_last_line(done.stderr)}.")
        return
    yield Finding("collective", OK, f"broadcast, all_to_all, all_gather, all_reduce and an update work on {where}.")
    if result["product"]:
        remedy = "torch has Triton compile it, which needs a C compiler and Python.h: install gcc and python3-dev."
        yield Finding("triton", FAIL, f"An outer product failed ({result['product']}). {remedy}")
    elif gpus:
        yield Finding("triton", OK, "The products that torch may leave to Triton work.")


def _run_python(arguments: list[str], subject: str, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", *arguments]
    try:
        with waiting(f"Still checking {subject}"):
            return subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS
            )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer in {_PATIENCE_SECONDS} seconds")


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].removeprefix("error: ").rstrip(".")
