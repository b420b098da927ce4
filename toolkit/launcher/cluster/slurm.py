"""The batch script that runs a prepared run under Slurm, and requeues it when its time is up."""

import math
import operator
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.config.secrets.rules import spans_within
from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.errors import ToolkitError
from toolkit.launcher.cores import cores_needed
from toolkit.launcher.waiting import waiting
from toolkit.protocol.events import EXIT_INTERRUPTED
from toolkit.record.provenance.image import NAME_VARIABLE

# What a quoted value of an #SBATCH line cannot hold.
_UNQUOTABLE = r"\n\r\"\\"
_ASKS_FOR_GPUS = ("--gpus", "--gres=", "--tres-per-task=", "--ntasks-per-gpu=")
_OF_ONE_JOB = re.compile(
    r"(SLURMD?|SRUN|TORCHELASTIC)_\w+|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_ADDR|CUDA_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_OF_THE_SITE = re.compile(r"SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS|ACCOUNT|MPI_TYPE|EXPORT_ENV|TIME_FORMAT)")


@dataclass(frozen=True)
class Request:
    # sbatch's own options, each as one word such as --time=4:00:00.
    options: list[str] = field(default_factory=list)
    grace_seconds: int = 120
    image: str | None = None
    runtime: str = "pyxis"

    def __post_init__(self) -> None:
        for option in filter(spans_within, [*self.options, f"--image={self.image}"]):
            raise ToolkitError(
                f"{option.partition('=')[0]} holds a secret, and the batch script is kept in the run's record. "
                "Export the secret before you submit, since the job inherits your variables."
            )
        for option in self.options:
            if not re.fullmatch(f"--[a-z][a-z-]*(=[^{_UNQUOTABLE}]*)?", option):
                raise ToolkitError(
                    f"{option!r} is not an sbatch option. Write it as --name=value, with no line break, backslash "
                    "or double quote."
                )
        limit = self.values().get("time", "")
        if 0 < _seconds(limit) <= self.grace_seconds:
            raise ToolkitError(
                f"--time={limit} is no longer than the {self.grace_seconds} seconds that --grace sets aside for "
                "saving, so the job would requeue itself for ever. Raise --time, or lower --grace."
            )

    def values(self) -> dict[str, str]:
        return dict(option[2:].partition("=")[::2] for option in self.options)

    def asks_for_gpus(self) -> bool:
        return any("gpu" in option for option in self.options if option.startswith(_ASKS_FOR_GPUS))


def batch_script(
    name: str, keys: ToolkitKeys, run_dir: Path, project: Path, mounts: list[Path], request: Request
) -> str:
    """`mounts` are the folders that a container must see."""
    log = str(run_dir / "logs" / "slurm.log").replace("%", "%%")
    if re.search(f"[{_UNQUOTABLE}]", log):
        raise ToolkitError(
            f"sbatch cannot write to {str(run_dir)!r}, since that holds a line break, a backslash or a double quote. "
            "Choose another run_dir."
        )
    ours = [
        f"--job-name={re.sub(r'[^A-Za-z0-9_.-]+', '_', name)}",
        f"--output={log}",
        "--open-mode=append",
        "--requeue",
    ]
    ours += _task_for_each_gpu(request.values())
    ours += _cores_for_each_task(keys, request)
    options = [*ours, f"--signal=B:USR1@{request.grace_seconds}", *request.options]
    directives = "\n".join("#SBATCH " + re.sub(r"=(.*)", r'="\1"', option) for option in options)
    return f"""#!/bin/bash
{directives}

cd {shlex.quote(str(project))} || exit
# Submitted from inside another job, this one would inherit that job's binding and memory, and srun would fail.
unset "${{!SLURM_CPU_BIND@}}" "${{!SLURM_MEM_BIND@}}" "${{!SLURM_MEM_PER_@}}"
# Some releases of srun do not inherit this.
[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# After a requeue, SLURM_NTASKS may still hold what was asked for. The allocation is spelt like 2(x3),1.
allocated=$(sed 's/(x/*/g; s/)//g; s/,/+/g' <<<"$SLURM_TASKS_PER_NODE")
[[ -z $SLURM_NTASKS ]] || export SLURM_NTASKS=$((allocated)) SLURM_NPROCS=$((allocated))
out_of_time= cancelled=
trap 'out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'cancelled=1' TERM

{shlex.join(_step(run_dir, project, mounts, request))} &
step=$!
# A signal ends `wait` early, while the ranks are still saving.
until wait "$step"; status=$?; ! kill -0 "$step" 2>/dev/null; do :; done

if [[ -z $cancelled && $status != 0 && ( -n $out_of_time || $status == {EXIT_INTERRUPTED} ) ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise ToolkitError("sbatch is not on this machine's PATH. Submit from a login node, or pass --print.")


def is_queued(job: str) -> bool:
    """Whether the job is waiting or running."""
    command = ["squeue", "--noheader", f"--jobs={job}"]
    with waiting("Waiting for Slurm to answer squeue"):
        return bool(shutil.which("squeue") and subprocess.run(command, capture_output=True).stdout.strip())


def sbatch(script: Path, secrets: dict[str, str]) -> str:
    """Returns the job's id. Slurm hands the job this environment, which is how its secrets get there."""
    command, environment = ["sbatch", "--parsable", str(script)], without_this_job(os.environ) | secrets
    with waiting("Waiting for Slurm to answer sbatch"):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ToolkitError(
            f"Slurm refused {script}: {' '.join(done.stderr.split())}. Mend the options and submit again."
        )
    return done.stdout.strip().partition(";")[0]


def without_this_job(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a new job, less what describes the job that we may be in."""
    is_inside = "SLURM_JOB_ID" in environment
    return {
        name: value
        for name, value in environment.items()
        if not (is_inside and _OF_ONE_JOB.fullmatch(name)) or _OF_THE_SITE.fullmatch(name)
    }


def _seconds(limit: str) -> int:
    """Slurm reads M, M:S, H:M:S and D-H[:M[:S]], and rounds up to a minute. Anything else gives 0, as no limit does."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return 0
    parts = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 60 * math.ceil((86400 * int(found[1] or 0) + sum(map(operator.mul, parts, units))) / 60)


def _task_for_each_gpu(given: dict[str, str]) -> list[str]:
    """Slurm's default is a task for each node, and a task is one rank."""
    if any(name.startswith("ntasks") for name in given):
        return []
    if per_node := _gpus_per_node(given):
        return [f"--ntasks-per-node={_count(per_node)}"]
    if (total := given.get("gpus")) and "gpus-per-task" not in given:
        # The second option keeps each task on a node that has a GPU for it.
        kind = "" if "," in total else total.rstrip("0123456789")
        return [f"--ntasks={_count(total)}", f"--gpus-per-task={kind}1"]
    return []


def _cores_for_each_task(keys: ToolkitKeys, request: Request) -> list[str]:
    """Slurm's default is one, which a rank would share with its loader's workers and with NCCL."""
    given = request.values()
    if given.keys() & {"cpus-per-task", "cpus-per-gpu"} or "cpu" in given.get("tres-per-task", ""):
        return []
    cores = cores_needed(keys, uses_nccl=request.asks_for_gpus())
    counts = {count for name, count in given.items() if name == "nodes" or name.startswith("ntasks")}
    if counts <= {"1"} and "ntasks-per-gpu" not in given and not _task_for_each_gpu(given):
        # A lone task starts its own ranks.
        gpus = _gpus_per_node(given) or given.get("gpus") or given.get("gpus-per-task", "1")
        cores *= keys.nproc if isinstance(keys.nproc, int) else _count(gpus)
    return [f"--cpus-per-task={cores}"] if cores > 1 else []


def _gpus_per_node(given: dict[str, str]) -> str:
    in_gres = (re.fullmatch(r"(?:gres[/:])?gpu(?:[:=](.*))?", each) for each in given.get("gres", "").split(","))
    return given.get("gpus-per-node") or ",".join(found[1] or "1" for found in in_gres if found)


def _count(gpus: str) -> int:
    """Each entry is `4`, `a100:4` or, for one card, `a100`."""
    counts = (entry.rpartition(":")[2] for entry in gpus.split(","))
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _step(run_dir: Path, project: Path, mounts: list[Path], request: Request) -> list[str]:
    # The ranks end one another when one fails, and must not be killed while they save.
    srun, resume = ["srun", "--kill-on-bad-exit=0"], ["resume", str(run_dir)]
    # A task that is bound to its GPU cannot see the others, and NCCL then fails between them.
    if request.asks_for_gpus():
        srun += [] if request.values().keys() & {"gpu-bind", "tres-bind"} else ["--gpu-bind=none"]
    if request.image is None:
        return [*srun, sys.executable, "-P", "-m", "toolkit", *resume]
    for path in mounts:
        if re.search("[,:]", str(path)):
            raise ToolkitError(f"A container cannot mount {path}, since its name holds a comma or a colon. Rename it.")
    binds = ",".join(f"{path}:{path}" for path in mounts)
    # Pyxis takes a bare file name for an image in a registry.
    image = str(Path(request.image).absolute()) if Path(request.image).exists() else request.image
    if request.runtime == "pyxis":
        inside = [f"--container-image={image}", f"--container-mounts={binds}", f"--container-workdir={project}"]
    else:
        inside = ["apptainer", "exec", "--nv", "--bind", binds, "--pwd", str(project), image]
    return [*srun, *inside, "env", f"{NAME_VARIABLE}={image}", "toolkit", *resume]
