"""The batch script that runs a prepared run under Slurm, and requeues it when its time is up."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.protocol.events import EXIT_INTERRUPTED
from toolkit.record.provenance.image import NAME_VARIABLE


@dataclass(frozen=True)
class Request:
    # sbatch's own options, each as one word such as --time=4:00:00.
    options: list[str] = field(default_factory=list)
    grace_seconds: int = 120
    image: str | None = None
    runtime: str = "pyxis"

    def __post_init__(self) -> None:
        for option in self.options:
            if not re.fullmatch(r"--[a-z][a-z-]*(=[^\n\r\"\\]*)?", option):
                raise ToolkitError(
                    f"{option!r} is not an sbatch option. Write it as --name=value, with no line break, backslash "
                    "or double quote."
                )


def batch_script(name: str, run_dir: Path, project: Path, mounts: list[Path], request: Request) -> str:
    """`mounts` are the folders that a container must see."""
    log = str(run_dir / "logs" / "slurm.log").replace("%", "%%")
    ours = [
        f"--job-name={re.sub(r'[^A-Za-z0-9_.-]+', '_', name)}",
        f"--output={log}",
        "--open-mode=append",
        "--requeue",
    ]
    ours += _task_for_each_gpu(dict(option[2:].partition("=")[::2] for option in request.options))
    options = Request([*ours, f"--signal=B:USR1@{request.grace_seconds}", *request.options]).options
    directives = "\n".join("#SBATCH " + re.sub(r"=(.*)", r'="\1"', option) for option in options)
    return f"""#!/bin/bash
{directives}

cd {shlex.quote(str(project))} || exit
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
    return bool(shutil.which("squeue") and subprocess.run(command, capture_output=True).stdout.strip())


def sbatch(script: Path, secrets: dict[str, str]) -> str:
    """Returns the job's id. Slurm hands the job this environment, which is how its secrets get there."""
    done = subprocess.run(
        ["sbatch", "--parsable", str(script)], env=os.environ | secrets, capture_output=True, text=True
    )
    if done.returncode:
        raise ToolkitError(
            f"Slurm refused {script}: {' '.join(done.stderr.split())}. Mend the options and submit again."
        )
    return done.stdout.strip().partition(";")[0]


def _task_for_each_gpu(given: dict[str, str]) -> list[str]:
    """Slurm's default is a task for each node, and a task is one rank."""
    gpus = re.fullmatch(r"(?:.*:)?(\d+)", given.get("gpus-per-node") or given.get("gres", "").partition("gpu")[2])
    return [f"--ntasks-per-node={gpus[1]}"] if gpus and not any(name.startswith("ntasks") for name in given) else []


def _step(run_dir: Path, project: Path, mounts: list[Path], request: Request) -> list[str]:
    # The ranks end one another when one fails, and must not be killed while they save.
    srun, resume = ["srun", "--kill-on-bad-exit=0"], ["resume", str(run_dir)]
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
