"""Two machines, each a host name and a disk of its own, train one stored run. Then one machine resumes it."""

import os
import socket
import subprocess

import pytest

from toolkit import open_run

from harness import TOOLKIT, long, needs_mount_namespaces, rows, show, toolkit
from stores import listing_of, needs_s3

pytestmark = [needs_s3, needs_mount_namespaces]
# Each copies the project to its empty disk, and starts its ranks there.
MACHINE = """
mount -t tmpfs none "$DISK" && hostname "$NAME" && cp -r "$PROJECT" "$DISK/$FOLDER" && cd "$DISK/$FOLDER" || exit 99
for rank in $RANKS; do RANK=$rank TMPDIR="$DISK" "$@" & last=$!; done
wait $last; code=$?; wait; exit $code
"""


def on_two_machines(project, *words, env=None, second_folder="project"):
    """The first has rank 0, and the second has two ranks. Returns the exit codes, and what rank 0 said."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (disk := project.parent / "disk").mkdir(exist_ok=True)
    world = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared = os.environ | world | {"DISK": str(disk), "PROJECT": str(project)} | (env or {})
    machines = [
        subprocess.Popen(
            ["unshare", "-rmu", "sh", "-c", MACHINE, "sh", *TOOLKIT, *words],
            env=shared | {"NAME": name, "RANKS": ranks, "FOLDER": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for name, ranks, folder in (("first", "0", "project"), ("second", "1 2", second_folder))
    ]
    said = [each.communicate(timeout=600)[0] for each in machines]
    assert not any(disk.iterdir())
    return [each.returncode for each in machines], "".join(said)


@pytest.mark.parametrize("backend", ["fsdp", long("exact")])
def test_two_machines_train_and_one_resumes(url, new_machine, tuned, backend):
    words = "train", "tuned", f"run_dir='{url}'", f"backend={backend}"
    codes, said = on_two_machines(new_machine(), *words, env={"STOP_AT": "5"})
    assert codes == [75, 75], said
    listing = listing_of(url)
    assert {f"output/seen-by-{rank}.txt" for rank in range(3)} <= listing.keys()
    assert not any("passing" in name for name in listing)
    assert "Several machines wrote everyones.txt" in said
    assert any("-of-" in name and "training-state" in name for name in listing) == (backend == "fsdp")
    assert "Resuming from step 5" in toolkit(*words, cwd=new_machine()).output
    run = open_run(url)
    assert (run.digest, run.guarantee, run.metrics()) == (show(tuned)["digest"], "exact", rows(tuned))
    assert (run.attempts[0].host, run.attempts[0].nproc) == ("first", 3)


@pytest.mark.long
def test_two_machines_resume_load_the_best_and_evaluate(url, new_machine, tuned):
    toolkit("train", "tuned", f"run_dir='{url}'", cwd=new_machine(), env={"STOP_AT": "5"}, code=75)
    codes, said = on_two_machines(new_machine(), "resume", url, "backend=fsdp", second_folder="elsewhere")
    assert codes == [0, 0], said
    run, local = open_run(url), open_run(tuned)
    assert (run.digest, run.guarantee, run.metrics(), run.result) == (local.digest, "exact", rows(tuned), local.result)
    codes, said = on_two_machines(new_machine(), "eval", url)
    assert codes == [0, 0], said
    assert "Restoring step 2" in said
