"""What counts as an input, with real processes and the real kernel, but without torch."""

import errno
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from toolkit.checks.inputs.ledger import InputLedger
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.data_file import additions_of

from harness import is_alive, long, wait_until

ATTEMPT = [sys.executable, "-P", str(Path(__file__).with_name("attempt.py"))]
NATIVE = "import ctypes; libc = ctypes.CDLL(None); libc.close(libc.open({!r}.encode(), 0))"
IN_A_WORKER = "\nif not os.fork():\n    {}\n    os._exit(0)\nos.wait()\n"
SNAPSHOTS = "../home/.cache/huggingface/hub/models--me--net"
REFUSALS = "|".join(map(os.strerror, (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.EBUSY)))
KERNEL_REFUSES = re.compile(rf"is opened \((Linux |kernel\.yama|seccomp: ({REFUSALS}))")


class Project:
    def __init__(self, tmp_path, seccomp):
        self.path, self.config, self.command = tmp_path / "my projét", {}, ATTEMPT
        self.environment = {"HOME": str(tmp_path / "home"), "TOOLKIT_SECCOMP": str(int(seccomp))}
        self.write("../home/.cache/keep", "")
        self.write("input.txt", "1")

    def write(self, name, text):
        path = Path(os.path.normpath(self.path / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def start(self, code, *resume):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | self.environment | {"CONFIG": json.dumps(self.config)}
        command = [*self.command, code, *resume]
        return subprocess.Popen(command, cwd=self.path, env=environment, text=True, process_group=0, **pipes)

    def attempt(self, code, *resume):
        """Why the run was stopped, or None."""
        with self.start(code, *resume) as process:
            for command in process.stdout:
                subprocess.run(command, shell=True, cwd=self.path, check=True)
                print(file=process.stdin, flush=True)
            said = process.stderr.read()
        if "cannot report" in said and self.environment["TOOLKIT_SECCOMP"] == "1":
            assert KERNEL_REFUSES.search(said), said
            pytest.skip(f"needs seccomp's notifications: {said}")
        assert process.returncode == 0 or "stopped: " in said, said
        return said.partition("stopped: ")[2] or None

    def data(self):
        return DataHashes(RunFolder(self.path / "run"), self.config, self.path)

    def resume(self, code):
        """Why the launcher or else the rank refuses, or None."""
        return "; ".join(self.data().changes(resuming=True)) or self.attempt(code, "resume")


@pytest.fixture
def watched(tmp_path):
    project = Project(tmp_path, seccomp=True)
    assert project.attempt("pass") is None
    return project


@pytest.fixture(params=["seccomp", long("fallback")])
def either(request, tmp_path):
    return Project(tmp_path, seccomp=request.param == "seccomp")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("input.txt", "record(); open('input.txt').close()"),
        ("input.txt", NATIVE.format("input.txt")),
        long("input.txt", "open('input.txt', 'r+b').close()"),
        ("input.txt", "record(); sh('cat input.txt > /dev/null')"),
        ("input.txt", "record()" + IN_A_WORKER.format("open('input.txt')")),
        long("../elsewhere/a.bin", "os.chdir('..'); open('elsewhere/a.bin')"),
        long("../home/.cache/torch/hub/net.pth", NATIVE.format("../home/.cache/torch/hub/net.pth")),
        ("../lib/helper.py", "sys.path.append('../lib'); import helper"),
    ],
)
@pytest.mark.parametrize("either", ["seccomp", "fallback"], indirect=True)
def test_an_input_is_covered_whoever_reads_it(either, name, code):
    either.write(name, "1")
    assert either.attempt(code) is None
    assert either.resume(code) is None
    either.write(name, "2")
    assert either.resume(code) == f"data, changed: {either.data().label(os.path.normpath(either.path / name))}"


def test_the_kernel_sees_native_code_and_programs_anywhere(watched):
    watched.write("../elsewhere/a.bin", "1"), watched.write("../elsewhere/b.bin", "1")
    shutil.copy(shutil.which("cat"), watched.path / "tool")
    code = NATIVE.format("../elsewhere/a.bin") + "; sh('cd ../elsewhere; \"$OLDPWD\"/tool b.bin > /dev/null')"
    assert watched.attempt(code) is None
    assert {Path(label).name for label in watched.data().files} == {"a.bin", "b.bin", "tool"}


def test_the_rank_lends_the_memory_that_the_listener_may_not_open(watched):
    """As under Yama, which this machine may lack."""
    watched.environment["BEFORE_THE_LISTENER"] = (
        "from toolkit.checks.inputs import listener\ndef deny(thread): raise PermissionError\n"
        "listener.open_memory = deny\n"
    )
    watched.write("b.txt", "1"), watched.write("c.txt", "1")
    assert watched.attempt("open('input.txt'); sh('cat b.txt >&2')" + IN_A_WORKER.format("open('c.txt')")) is None
    assert set(watched.data().files) == {"input.txt", "b.txt", "c.txt"}


def test_a_listener_that_cannot_start_fails_these_tests(watched):
    watched.environment["BEFORE_THE_LISTENER"] = "import no_such_module\n"
    with pytest.raises((AssertionError, pytest.skip.Exception), match="did not start") as raised:
        watched.attempt("pass")
    assert raised.type is AssertionError


def test_a_link_that_is_pointed_elsewhere_is_a_change(either):
    either.write("other.txt", "2")
    (either.path / "latest").symlink_to("input.txt")
    either.attempt("open('latest')")
    subprocess.run(["ln", "-sf", "other.txt", "latest"], cwd=either.path, check=True)
    assert either.resume("open('latest')") == "data, changed: latest"


def test_a_folder_counts_by_the_kind_of_file_that_was_read_from_it(either):
    code = "[path.read_text() for path in sorted(Path('shards').glob('*.txt'))[:1]]; os.listdir('classes')"
    either.write("shards/0.txt", "1"), either.write("classes/cat", "")
    either.attempt(code)
    either.write("shards/README.md", ""), either.write("notes.txt", "")
    assert either.resume(code) is None
    either.write("shards/1.txt", "1"), either.write("classes/dog", "")
    assert either.resume(code) == "data, new: classes/dog, shards/1.txt"


def test_another_runs_entry_in_a_shared_cache_counts_only_if_it_is_read(watched):
    ours, theirs = f"../shared/cache-{'a1' * 8}.arrow", f"../shared/cache-{'b2' * 8}_00000_of_00002.arrow"
    code = f"os.listdir('../shared'); open({ours!r})"
    watched.write(ours, "1")
    watched.attempt(code)
    watched.write(theirs, "2")
    assert watched.resume(code) is None
    assert "not read before" in watched.resume(f"{code}; open({theirs!r})")
    watched.write("../shared/train-2.arrow", "3")
    assert watched.resume(code).endswith("/shared/train-2.arrow")


def test_a_resumed_set_up_may_not_read_another_file(watched):
    code = "[path.read_text() for path in Path().glob('*.txt')]"
    watched.attempt(code)
    watched.write("more.txt", "1")
    assert "not read before: more.txt" in watched.resume(code)
    assert "not read before: more.txt" in watched.resume(code), "a refusal must not enter the record"


@pytest.mark.parametrize(
    "code",
    [
        "open('input.txt').close(); record(); outside('echo 2 > input.txt'); open('input.txt').close()",
        "record(); open('input.txt').close(); outside('echo 2 > input.txt'); open('input.txt').close()",
        "held = open('input.txt'); record(); outside('echo 2 > input.txt'); record()",
        "import mmap\nwith open('input.txt') as f: held = mmap.mmap(f.fileno(), 0, prot=1)\n"
        "record(); outside('echo 2 > input.txt'); record()",
        "record(); outside('echo 2 > set/input.txt'); open('set/input.txt').close()",
        "os.listdir('set'); record(); outside('echo 2 > set/new-input.txt'); os.listdir('set')",
    ],
)
def test_a_change_under_a_live_run_stops_it(either, code):
    either.write("set/input.txt", "1")
    either.config = {"data": {"root": "set"}}
    assert "input.txt" in either.attempt(code)


@pytest.mark.parametrize("hashed", ["record(); ", ""])
def test_a_change_after_the_last_read_refuses_only_the_resume(either, hashed):
    assert either.attempt(f"open('input.txt').close(); {hashed}outside('echo 2 > input.txt')") is None
    assert either.resume("pass") == "data, changed: input.txt"


def test_a_read_that_inotify_reports_late_is_not_of_the_later_version(tmp_path):
    late = "import gc\nwith next(each for each in gc.get_objects() if type(each).__name__ == 'InotifyWatch')._lock: "
    assert Project(tmp_path, False).attempt(late + "open('input.txt').close(); outside('echo 2 > input.txt')") is None


SAVE, LOAD = "record(); Path('best').write_text('mine'); record(); ", "Path('best').read_text(); "


@pytest.mark.parametrize("code", [LOAD, "record(); record(); " + LOAD])
def test_what_an_earlier_attempt_wrote_is_read_only_as_it_was_left(either, code):
    either.attempt(SAVE + "Path('best').write_text('better'); record(); os._exit(0)")
    either.write("best", "another run's")
    assert either.resume("record()") is None
    assert "changed: best" in either.resume(code)
    either.write("best", "better")
    assert either.resume(code) is None
    either.write("best", "another run's")
    assert either.resume(SAVE + LOAD) is None


def test_writing_a_file_from_a_wrong_version_does_not_excuse_it(watched):
    watched.attempt(SAVE)
    watched.write("best", "another run's")
    for _ in range(2):
        assert "changed: best" in watched.resume("record(); Path('best').write_text(Path('best').read_text())")


@pytest.mark.parametrize(
    "code",
    [
        SAVE + "Path('best').write_text('just before a kill'); os._exit(0)",
        SAVE + "Path('best').write_text('after the loop')",
        "record(); print(1, file=open('best', 'a')); record()",
        "record(); log = open('best', 'w'); record(); print(1, file=log, flush=True); os._exit(0)",
    ],
)
def test_a_log_or_a_file_written_after_the_last_checkpoint_may_differ(either, code):
    either.attempt(code)
    either.write("best", "more")
    assert either.resume("record(); " + LOAD) is None


def test_a_cache_that_the_run_made_and_read_outdates_it(either):
    logs = "open('log', 'a').close(); open('log').close(); held = open('out', 'w'); open('out').close(); "
    either.attempt(
        logs
        + "Path('cache').write_text('1'); open('cache'); Path('dump').touch(); record(); held.write('1'); held.close()"
    )
    for name in ("log", "dump"):
        either.write(name, "2")
    assert either.data().changed_caches() == []
    either.write("cache", "2")
    assert either.data().changed_caches() == ["data, changed: cache"]
    (either.path / "run").rename(either.path / "first")
    first = DataHashes(RunFolder(either.path / "first"), {}, either.path)
    either.attempt("open('cache')")
    assert first.changed_caches() == ["data, changed: cache"]
    either.attempt("Path('cache').write_text('3'); open('cache')")
    assert first.changed_caches() == [], "each run makes its own"


def test_a_new_file_of_a_series_in_the_projects_own_folder_outdates_the_run(either):
    either.write("part1.csv", "1")
    either.attempt("[path.read_text() for path in Path().glob('part*.csv')]")
    either.write("results.csv", "1"), either.write("part2.md", "")
    assert either.data().changes() == []
    either.write("part2.csv", "1")
    assert either.data().changes() == ["data, new: part2.csv"]


def test_the_data_may_move_behind_a_link_that_the_code_resolves(either):
    code = "[path.read_text() for path in Path('link').resolve().iterdir()]"
    either.write("store/a", "1")
    either.config = {"data": {"root": "link"}}
    (either.path / "link").symlink_to("store")
    either.attempt(code)
    subprocess.run("mv store moved; ln -sfn moved link", shell=True, cwd=either.path, check=True)
    assert either.resume(code) is None
    either.write("moved/a", "2")
    assert either.resume(code) == "data, changed: link/a"


def test_a_database_is_an_input_until_the_run_writes_it(watched):
    with sqlite3.connect(watched.path / "a.db") as database:
        database.execute("create table t (x)")
    opened = "import sqlite3; db = sqlite3.connect('a.db'); db.execute('select * from t'); record(); "
    insert = "db.execute('insert into t values (1)'); db.commit()"
    by_another = f"{sys.executable} -c \"import sqlite3; db = sqlite3.connect('a.db'); {insert}\""
    assert "changed: a.db" in watched.attempt(f"{opened}outside({by_another!r})")
    assert watched.resume(opened) == "data, changed: a.db"
    assert watched.attempt(opened + insert) is None
    assert watched.resume(opened + insert) is None


HARMLESS = """
import tempfile, shutil
if not os.path.exists('cache/a.bin'):
    os.makedirs('cache.partial'); Path('cache.partial/a.bin').write_text('1'); os.rename('cache.partial', 'cache')
Path('cache/a.bin').read_text()
log = open('log.txt', 'a'); Path('log.txt').read_text()
for name in ('/etc/passwd', '/proc/cpuinfo', '../home/.cache/huggingface/token', '.env', 'a.lock', '../font.ttf'):
    Path(name).read_bytes()
shutil.rmtree('old', ignore_errors=True)
os.makedirs('exports', exist_ok=True); os.makedirs('numbered', exist_ok=True)
os.mkdir(f'numbered/{len(os.listdir("numbered"))}')
for step in range(3):
    record()
    print(time.time(), file=log, flush=True); Path('log.txt').read_text()
    Path('export.tmp').write_text(str(time.time())); os.replace('export.tmp', 'export'); Path('export').read_text()
    Path(f'exports/{time.time()}').touch(); os.listdir('exports')
    Path('run/output/a').write_text(str(time.time())); Path('run/output/a').read_text()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, 'a').write_text('1'); Path(scratch, 'a').read_text()
    outside('touch input.txt' if step else 'true'); Path('input.txt').read_text()
record()
Path(f'set/{time.time()}.cache').touch(); print('more', file=log, flush=True)
os._exit(0)
"""


def test_own_files_the_system_and_secrets_are_no_inputs(either):
    for name in ("../home/.cache/huggingface/token", ".env", "a.lock", "../font.ttf", "set/a", "log.txt", "old/a/b"):
        either.write(name, "1")
    either.config = {"data": {"root": "set"}}
    assert either.attempt(HARMLESS) is None
    assert set(json.loads((either.path / "run/data.json").read_text())) == {"data.root", "input.txt"}
    assert either.resume(HARMLESS) is None
    shutil.rmtree(either.path / "cache")
    assert either.resume(HARMLESS) is None
    either.write("cache/a.bin", "2")
    assert "changed: cache/a.bin" in either.resume(HARMLESS)


CREDENTIALS = {
    "../home/.cache/huggingface/token": "hf_{}",
    "password.txt": "word{}",
    "my_token.txt": "abc-{}-defg\n",
    "token.json": '{{"refresh_token": "1//0abcdefg{}"}}',
}
NAMED_ALIKE = {"train_token.txt": "0.1234567{}", "token.txt": "the\nof\n{}", "eos_token.txt": "<|end of {}|>"}


def test_a_file_named_like_a_secret_is_an_input_unless_it_holds_one(either):
    for name, text in (CREDENTIALS | NAMED_ALIKE).items():
        either.write(name, text.format(1))
    reader = f"for name in {[*CREDENTIALS, *NAMED_ALIKE]}: Path(name).read_text()"
    assert either.attempt(reader) is None
    assert set(either.data().files) == set(NAMED_ALIKE)
    for name, text in CREDENTIALS.items():
        either.write(name, text.format(2))
    assert either.resume(reader) is None
    either.write("train_token.txt", "0.5")
    assert either.resume(reader) == "data, changed: train_token.txt"
    (either.path / "run" / "data.json").write_text("{}")  # as the last release left it
    assert either.resume(reader) is None


def test_runs_of_one_experiment_may_share_a_cache_under_the_data(either):
    either.write("set/a", "1")
    either.config = {"data": {"root": "set"}}
    either.attempt("Path('set/second.cache').touch()")
    (either.path / "run").rename(either.path / "peer")
    (either.path / "set/second.cache").rename(either.path / "aside")
    either.attempt("pass")
    (either.path / "aside").rename(either.path / "set/second.cache")
    assert either.data().changes() == []
    shutil.rmtree(either.path / "peer")
    assert either.data().changes() == ["data, new: set/second.cache"]


def test_asking_git_for_the_commit_reads_no_input(watched):
    subprocess.run("git init -q; git add input.txt; echo 2 > input.txt", shell=True, cwd=watched.path, check=True)
    watched.attempt("sh('git diff >&2')")
    assert not watched.data().files


def test_a_hub_model_is_known_by_its_commit_wherever_the_cache_lies(either):
    code = f"open(Path('{SNAPSHOTS}/snapshots', Path('{SNAPSHOTS}/refs/main').read_text(), 'weights'))"
    for commit in "ab":
        either.write(f"{SNAPSHOTS}/snapshots/{commit * 40}/weights", commit)
    either.write(f"{SNAPSHOTS}/refs/main", "a" * 40)
    either.attempt("record(); " + code)
    assert list(either.data().files) == [f"hub:me/net@{'a' * 40}/weights"]
    either.write(f"{SNAPSHOTS}/refs/main", "b" * 40)
    moved = f"hub:me/net@main: was commit {'a' * 40}, is {'b' * 40}"
    assert either.data().changes() == [moved]
    assert moved in either.resume("record(); " + code)
    (either.path / SNAPSHOTS).rename(either.path / "models--me--net")
    assert either.resume(f"open('models--me--net/snapshots/{'a' * 40}/weights')") is None


def test_many_files_are_listed_by_folder(either):
    for number in range(150):
        either.write(f"images/{number}", "1")
    either.attempt("[Path(f'images/{number}').read_text() for number in range(150)]")
    assert list(json.loads((either.path / "run/data.json").read_text())) == ["images/"]
    (either.path / "images/7").unlink()
    assert either.resume("pass") == "data, missing: images/7"


def test_a_record_of_the_first_format_is_understood_and_may_lack_files(watched):
    watched.attempt("open('input.txt')")
    shutil.rmtree(watched.path / "run/provenance")
    watched.write("teacher.bin", "1")
    assert watched.resume("open('input.txt'); open('teacher.bin')") is None
    watched.write("teacher.bin", "2")
    assert watched.resume("pass") == "data, changed: teacher.bin"


def test_another_machines_files_join_the_record_unless_they_contradict_it(watched):
    ledger = InputLedger(watched.data(), [], sees_all=True)
    theirs = {name: {"sha256": "0" * 64, "stamp": [1, 2, 3, 4]} for name in ("input.txt", "/local/disk/shard")}
    assert ledger.adopt(theirs) == ["data, not the same on all machines: input.txt"]
    ledger.data.save()
    assert watched.data().changes() == ["data, changed: input.txt"], "a file on their disk is not missing here"


def test_the_filter_needs_no_privileges(watched):
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    if subprocess.run(" ".join([*drop, "true"]), shell=True, capture_output=True).returncode == 0:
        watched.command = [*drop, *ATTEMPT]
    elif os.geteuid() == 0:
        pytest.skip("needs setpriv, to give up root's privileges")
    code = "assert 'NoNewPrivs:\\t1' in Path('/proc/self/status').read_text(); sh('cat input.txt >&2')"
    assert watched.attempt(code) is None
    assert list(watched.data().files) == ["input.txt"]


def test_a_helper_may_clean_up_after_the_rank(watched):
    watched.attempt("sh('(sleep 0.5; rm input.txt) &')")
    assert not (watched.path / "input.txt").exists()


def listener_of(process):
    def is_listener(each):
        return "inputs.listener" in " ".join(each.info["cmdline"] or []) and os.getpgid(each.pid) == process.pid

    (listener,) = filter(is_listener, psutil.process_iter(["cmdline"]))
    return listener


@pytest.mark.parametrize("victim", ["rank", "listener"])
def test_the_listener_outlasts_a_stop_signal_and_lives_as_long_as_its_rank(watched, victim):
    with watched.start("outside('1'); open('input.txt'); outside('2')") as process:
        process.stdout.readline()
        listener = listener_of(process)
        listener.terminate()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "2\n"
        (process if victim == "rank" else listener).kill()
        assert process.wait(10) == -signal.SIGKILL
        wait_until(lambda: not is_alive(listener), seconds=10)


def test_a_checkpoint_writes_only_the_hashes_that_are_new(watched):
    for number in range(1300):
        watched.write(f"images/{number}", "1")
    read = "[Path(f'images/{{number}}').read_text() for number in range({}, {})]; record()\n".format
    killed = read(0, 1100) + read(1100, 1200) + read(1200, 1300) + "os._exit(0)"
    assert watched.attempt(killed) is None
    folder = RunFolder(watched.path / "run")
    assert [len(json.loads(each.read_text())["images/"]) for each in additions_of(folder)] == [100, 100]
    assert len(watched.data().files) == 1300

    watched.write("images/1250", "2"), (watched.path / "images/1150").unlink()
    assert watched.resume("pass") == "data, changed: images/1250; data, missing: images/1150"
    watched.data().accept()
    assert (additions_of(folder), len(watched.data().files), watched.data().changes()) == ([], 1299, [])


def test_a_run_that_ends_folds_those_hashes_into_one_file(watched):
    for number in range(1200):
        watched.write(f"images/{number}", "1")
    read = "[Path(f'images/{{number}}').read_text() for number in range({}, {})]; record()\n".format
    assert watched.attempt(read(0, 1100) + read(1100, 1200) + "record(is_last=True)") is None
    folder = RunFolder(watched.path / "run")
    assert (additions_of(folder), len(json.loads(folder.data_hashes.read_text())["images/"])) == ([], 1200)
