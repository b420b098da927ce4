"""A replay changes none of the user's files, on each kind of kernel, and a harmless program still verifies."""

import ctypes
import json
import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from toolkit.config.secrets.hiding import Secrets
from toolkit.launcher.console import Console
from toolkit.launcher.supervisor import supervise
from toolkit.protocol.job import SCRIPT, Job, Replay
from toolkit.record.folder import RunFolder
from toolkit.replay.sandbox.root import sandbox_base_of
from toolkit.script.ranks import script_environment

from harness import ROOT, copy_project, edit_json, files_but_findings, long, needs_mount_namespaces, refused, toolkit
from old_kernel import Without

UNSHARE, LANDLOCK = {"x86_64": 272, "aarch64": 97}.get(platform.machine()), 444
FORBIDDEN_CALLS = {"overlay": [], "landlock": [UNSHARE], "unprotected": [UNSHARE, LANDLOCK]}
NOTICES = {"landlock": "No overlay can be mounted", "unprotected": "Neither an overlay nor Landlock"}
NOBODY = 65534

EXPORTER = """\
import os, shutil, sqlite3, subprocess
from pathlib import Path
import safetensors.torch, torch

def main(run):
    learner = run.learner("model", torch.nn.Linear(2, 1), lambda params: torch.optim.SGD(params, 0.1))
    data = run.loader(torch.randn(8, 2), batch_size=4, micro_batch_size=4)
    Path("export").mkdir(exist_ok=True)
    for step in run.steps(6):
        run.log(learner.update(lambda model, x: model(x).square().mean(), next(data)))
        if not run.is_main:
            continue
        os.rename("export", "previous")
        os.mkdir("export")
        shutil.rmtree("previous")
        for folder in ("export", "linked", "../beside", run.config.scratch, Path(__file__).parent, "run/output"):
            safetensors.torch.save_file(learner.model.state_dict(), f"{folder}/model.safetensors")
            torch.save(learner.model.state_dict(), f"{folder}/model.pt")
            with sqlite3.connect(f"{folder}/steps.db") as database:
                database.execute("create table if not exists steps (step)")
                database.execute("insert into steps values (?)", (step,))
            chores = f"echo {step} >> steps.txt && touch new && rm -f *.mark && mv new {step}.mark"
            subprocess.run(chores, shell=True, cwd=folder, check=True)
"""
UNSEEDED = """\
import numpy, safetensors.numpy
open("done.txt", "w").write("yes")
safetensors.numpy.save_file({{"w": numpy.random.default_rng({seed}).random(3)}}, {path})
"""
BUSY = """\
import fcntl, multiprocessing, os, sys, tempfile
assert "result.txt" not in os.listdir("out") + os.listdir(sys.argv[1])
open("out/result.txt", "w").write(f"{os.getuid()} {os.getgid()} {open('input.txt').read()}")
os.system(f"echo child > {sys.argv[1]}/result.txt")
os.rename("out", "aside"), os.rename("aside", "out")
with open(os.path.expanduser("~/.cache/huggingface/datasets/a.lock"), "w") as lock, tempfile.TemporaryFile():
    fcntl.flock(lock, fcntl.LOCK_EX)
    with multiprocessing.Manager(), multiprocessing.Lock(), open(os.devnull, "w"), open("/proc/self/status"):
        pass
"""


def as_on_a_kernel_with(method, **options):
    """The options under which a command finds `method` to be the best that there is."""
    unshare = "unshare -m" if options.get("user", os.geteuid()) == 0 else "unshare -rm"
    mount = f"mkdir a b c && {unshare} mount -t overlay -o lowerdir=a,upperdir=b,workdir=c,userxattr overlay a"
    trial = f"own=$(mktemp -d) || exit; trap 'chmod -R u+rwx $own; rm -r $own' EXIT; cd $own && {mount}"
    works = {
        "overlay": lambda: subprocess.run(trial, shell=True, capture_output=True, **options).returncode == 0,
        "landlock": lambda: ctypes.CDLL(None).syscall(LANDLOCK, None, ctypes.c_long(0), 1) > 0,
        "unprotected": lambda: True,
    }
    if UNSHARE is None or not works[method]():
        pytest.skip(f"needs a kernel that allows {method}")
    return {"preexec_fn": Without(FORBIDDEN_CALLS[method]), **options}


@pytest.fixture(params=["overlay", long("landlock")])
def method(request):
    return request.param


# For the tests that hold each method to the rule itself.
both_methods = pytest.mark.parametrize("method", ["overlay", "landlock"])


@pytest.fixture
def replay(method, project, tmp_path):
    """Runs a command, and checks that it used `method` and left every file as it was."""
    options = as_on_a_kernel_with(method)

    def run(*arguments, code=0, env=None):
        before = everything_in(tmp_path)
        done = toolkit(*arguments, cwd=project, code=code, env=env, **options)
        assert everything_in(tmp_path) == before
        assert [each for each in NOTICES if NOTICES[each] in done.stdout] == [method] * (method in NOTICES)
        return done.output

    return run


def everything_in(folder):
    """A run's folder gains the replay's finding."""
    paths = (path for path in folder.rglob("*") if path.name != "verified.jsonl" and not RunFolder(path).holds_a_run())
    return files_but_findings(folder), {path: path.lstat().st_mtime_ns for path in paths}


def record(project, script, *arguments):
    (project / "script.py").write_text(script)
    toolkit("run", "--run-dir", "run", "--", sys.executable, "script.py", *arguments, cwd=project)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    home = tmp_path_factory.mktemp("exported")
    for name in ("my, project: é", "far", "beside", "scratch"):
        (home / name).mkdir()
    project = home / "my, project: é"
    (project / "linked").symlink_to(home / "far")
    (project / "exporter.py").write_text(EXPORTER)
    (project / "exporter.yaml").write_text(f"entry: exporter.main\nscratch: {home / 'scratch'}\nnproc: 1\n")
    toolkit("train", "exporter.yaml", "run_dir=run", cwd=project)
    return project


@both_methods
def test_an_experiment_that_exports_by_every_route_verifies_and_changes_nothing(exported, method):
    before, options = everything_in(exported.parent), as_on_a_kernel_with(method)
    said = toolkit("verify", "run", "--from", "start", "--steps", "2", cwd=exported, **options).stdout
    assert "Verified" in said
    assert NOTICES.get(method, "") in said
    assert everything_in(exported.parent) == before


@pytest.mark.parametrize("seed", [None, long(1)])
def test_native_writes_through_a_link_are_recorded_compared_and_kept(project, tmp_path, replay, seed):
    (tmp_path / "scratch").mkdir()
    (project / "out").symlink_to(tmp_path / "scratch")
    record(project, UNSEEDED.format(seed=seed, path="'out/w.safetensors'"))
    assert list(json.loads((project / "run" / "outputs.json").read_text())) == ["done.txt", "out/w.safetensors"]
    said = replay("verify", "run", code=0 if seed else 1)
    assert ("wrote: done.txt, out/w.safetensors" if seed else "These files differ: out/w.safetensors.") in said


@pytest.mark.long
def test_a_write_that_the_record_lacks_is_compared_with_the_users_file(project, tmp_path, replay):
    (tmp_path / "scratch").mkdir()
    (project / "out").symlink_to(tmp_path / "scratch")
    record(project, UNSEEDED.format(seed=None, path="'out/w.safetensors'"))
    edit_json(project / "run" / "outputs.json", lambda outputs: outputs.pop("out/w.safetensors"))
    edit_json(project / "run" / "script.json", lambda notes: notes["made"].remove("out/w.safetensors"))
    assert "w.safetensors" in replay("verify", "run", code=1).partition("These files differ")[2]


@pytest.mark.parametrize("native", [long(False), True])
@both_methods
def test_an_absolute_path_in_the_code_is_covered_or_denied(project, tmp_path, replay, method, native):
    path = repr(str(tmp_path / "result"))
    record(project, UNSEEDED.format(seed=1, path=path) if native else f"open({path}, 'w').write('1')")
    code, words = {"overlay": (0, "Equal bits"), "landlock": (1, "Permission denied")}[method]
    said = replay("verify", "run", code=code)
    assert words in said
    assert str(tmp_path / "result") in said or (native and method == "landlock")


@both_methods
def test_the_kernel_stops_what_no_search_could_foresee(project, tmp_path, replay):
    (tmp_path / "old").mkdir()
    for name in "abcd":
        (tmp_path / "old" / name).write_text("precious")
    record(project, "import os; open('done', 'w'); os.system(os.environ.get('LATER', 'true'))")
    later = f"cd {tmp_path}/old; echo x >> a; rm b; mv c e; ln d $OLDPWD/.d; echo x > $OLDPWD/.d; mkdir f; true"
    assert "Equal bits" in replay("verify", "run", env={"LATER": later})


@pytest.mark.long
def test_large_files_that_the_run_wrote_are_safe_too(project, replay):
    record(
        project,
        "import os; os.makedirs('out', exist_ok=True); open('out/a', 'w'); open('out/.big', 'ab').write(bytes(2**26))",
    )
    edit_json(project / "run" / "script.json", lambda notes: notes.update(made=["out/a"]))
    assert "Equal bits" in replay("verify", "run")


def test_without_a_guard_a_replay_is_refused_and_a_resume_goes_on(exported, tmp_path):
    before, options = everything_in(exported.parent), as_on_a_kernel_with("unprotected")
    for command in ("verify", "reproduce"):
        assert "pass --unprotected" in refused(command, "run", cwd=exported, **options)
    assert everything_in(exported.parent) == before

    project = copy_project(tmp_path)
    toolkit("train", "tricky", "nproc=1", "steps=4", "run_dir=run", cwd=project)
    said = toolkit("resume", "run", "steps=5", cwd=project, **options).output
    assert "The restore could not be checked. Neither an overlay nor Landlock" in said
    assert "Finished at step 5" in said


def test_without_a_guard_a_script_is_run_again_only_when_asked(project, tmp_path):
    export, options = tmp_path / "export.txt", as_on_a_kernel_with("unprotected")
    (project / "where.txt").write_text(str(export))
    record(project, "import os; open('done', 'w'); os.system('echo theirs > $(cat where.txt)')")
    export.write_text("mine")
    refused("verify", "run", cwd=project, **options)
    assert export.read_text() == "mine"
    said = toolkit("verify", "run", "--unprotected", cwd=project, **options).stdout
    assert said.index("may change your files") < said.index("Equal bits")


@pytest.mark.long
@pytest.mark.parametrize("method", ["landlock"])
def test_copies_cover_a_variable_that_the_code_reads(project, tmp_path, replay, monkeypatch):
    (tmp_path / "deep/scratch").mkdir(parents=True)
    monkeypatch.setenv("MY_SCRATCH", str(tmp_path / "deep" / "scratch"))
    record(project, "import os; open('done', 'w'); assert not os.system('date >> $MY_SCRATCH/a.log')")
    assert "Equal bits" in replay("verify", "run")


@pytest.mark.parametrize("method", ["overlay"])
def test_an_overlay_keeps_sockets_and_spares_files_in_shared_memory(project, replay):
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        with socket.create_server(f"{folder}/service", family=socket.AF_UNIX):
            connect = f"socket.socket(socket.AF_UNIX).connect('{folder}/service')"
            record(project, f"import os, socket; {connect}; open('done', 'w'); os.system('echo x >> {shared.name}')")
            assert "Equal bits" in replay("verify", "run")
        assert shared.read() == b"x\n"


@pytest.mark.long
@needs_mount_namespaces
@pytest.mark.parametrize("method", ["landlock"])
def test_a_project_with_a_mount_in_it_falls_back_to_copies(project, method):
    as_on_a_kernel_with(method)
    (project / "disk").mkdir()
    (project / "script.py").write_text("open('disk/result', 'w').write('1')")
    steps = "mount -t tmpfs none disk && $0 -m toolkit run -- $0 script.py && echo mine > disk/result"
    steps += " && $0 -m toolkit verify latest && cat disk/result"
    said = subprocess.check_output(["unshare", "-rm", "sh", "-c", steps, sys.executable], cwd=project, text=True)
    assert NOTICES[method] in said
    assert said.endswith("disk/result\nmine\n")


def test_launches_into_one_folder_share_their_files_and_others_do_not(project, tmp_path):
    record(project, "open('done', 'w')")
    with sandbox_base_of(RunFolder(project / "run"), project) as sandbox_base:
        for name in ("first", "first", "second"):
            (own := tmp_path / name).mkdir(exist_ok=True)
            job = Job(
                **dict.fromkeys(("run_dir", "output_dir", "log_dir"), str(own)),
                mode=SCRIPT,
                config={"nproc": None},
                project=str(sandbox_base.of(project)),
                source_copies={},
                device="cpu",
                world_size=1,
                argv=["sh", "-c", "printf x >> count; cat count; echo"],
                replay=Replay(rows="", sandbox_base=str(sandbox_base.root)),
            )
            environment = os.environ | script_environment(0, None, own / "notes")
            supervise(job, environment, Secrets({}), Console("file", own / "launcher.log"))
    assert [(tmp_path / name / "rank0.log").read_text().split() for name in ("first", "second")] == [["x", "xx"], ["x"]]
    assert not (project / "count").exists()


@pytest.mark.long
def test_a_user_who_is_not_root_keeps_their_ids_caches_and_devices(method):
    python, options = sys.executable, {}
    if os.geteuid() == 0:
        options = {"user": NOBODY, "group": NOBODY, "extra_groups": [NOBODY - 1]}
        python = "/usr/bin/python{}.{}".format(*sys.version_info)  # root's own may lie in root's home
    with tempfile.TemporaryDirectory() as scratch:
        # As on a cluster: the user's folders lie in one of root's, and belong to a team.
        (top := Path(scratch)).chmod(0o755)
        home, far = top / "home", top / "far"
        for folder in (home / "project" / "out", home / ".cache" / "huggingface" / "datasets", far):
            folder.mkdir(parents=True)
        (home / "project" / "busy.py").write_text(BUSY)
        (home / "project" / "input.txt").write_text("1")
        for path in top.rglob("*") if options else []:
            os.chown(path, NOBODY, NOBODY - 1)
        environment = {"HOME": str(home), "PATH": os.defpath, "PYTHONPATH": str(ROOT), "PYTHONUSERBASE": sys.prefix}
        options |= {"env": environment, "cwd": home / "project"}
        if not Path(python).exists() or subprocess.run([python, "-c", "import toolkit.cfgs"], **options).returncode:
            pytest.skip("needs a Python and a toolkit that another user can run")
        options = as_on_a_kernel_with(method, **options)
        subprocess.run([python, "-m", "toolkit", "run", "--", python, "busy.py", far], check=True, **options)
        before = everything_in(top)
        done = subprocess.run([python, "-m", "toolkit", "verify", "latest"], capture_output=True, text=True, **options)
        assert f"wrote: {far}/result.txt, out/result.txt" in done.stdout, done.stdout + done.stderr
        assert [each for each in NOTICES if NOTICES[each] in done.stdout] == [method] * (method in NOTICES)
        assert everything_in(top) == before


READER = """\
from pathlib import Path
import torch

def main(run):
    run.track(model=torch.nn.Linear(1, 1))
    samples = list(Path("samples").iterdir())
    total = sum(len(path.read_bytes()) for path in samples)
    assert all(path.stat().st_ctime_ns < run.config.written for path in samples), "these are copies"
    for step in run.steps(2):
        run.log({"total": total})
"""


@both_methods
def test_new_data_that_the_run_only_read_is_not_copied(replay, project):
    (project / "samples").mkdir()
    for number in range(3):
        with (project / "samples" / str(number)).open("wb") as sample:
            sample.truncate(2**25)
    (project / "reader.py").write_text(READER)
    (project / "reader.yaml").write_text(f"entry: reader.main\nnproc: 1\nwritten: {time.time_ns()}\n")
    toolkit("train", "reader.yaml", "run_dir=run", cwd=project)
    replay("verify", "run")
