"""toolkit resume --debug, and a breakpoint() in a normal run."""

import contextlib
import fcntl
import os
import pty
import re
import select
import shutil
import signal
import termios
from pathlib import Path

import psutil
import pytest
from commands.test_sandbox import as_on_a_kernel_with

from toolkit.replay.breakpoint_edits import same_program

from harness import code_block, files_of, long, refused, rows, show, started, toolkit, wait_until

PROJECT = Path(__file__).with_name("project")


def trained(folder, *overrides, **options):
    project = shutil.copytree(PROJECT, folder / "my projét", ignore=shutil.ignore_patterns("__pycache__"))
    return project, toolkit("train", "fit.yaml", "run_dir=run", *overrides, cwd=project, **options)


def debug(project, *arguments, typed="", **options):
    return toolkit("resume", "run", "--debug", *arguments, cwd=project, input=typed, **options)


def loss_at(project, step):
    return next(row["loss"] for row in rows(project / "run") if row["step"] == step)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """On two ranks under fsdp, past a breakpoint() in each step from 6 on."""
    return trained(tmp_path_factory.mktemp("finished"), "nproc=2", "backend=fsdp", env={"FAULT": "breakpoint"})


@contextlib.contextmanager
def edited(file, old, new):
    before = file.read_text()
    assert old in before
    file.write_text(before.replace(old, new))
    try:
        yield
    finally:
        file.write_text(before)


def test_a_normal_run_says_once_how_to_stop_at_a_breakpoint(finished):
    project, done = finished
    assert done.output.count("fit.py:27: breakpoint()") == 1
    assert f"toolkit resume '{project / 'run'}' --debug --step 6\n" in done.output
    assert (show(project / "run")["status"], show(project / "run")["guarantee"]) == ("finished", "exact")


def test_a_step_has_the_runs_bits_and_nothing_changes(finished):
    project, _ = finished
    before = files_of(project)
    # The draw at the prompt must not reach the step, and the breakpoints of steps 6 and 7 come too early.
    typed = "p ('at', step, run.world_size)\np torch.rand(3)\nuntil 43\nnext\np ('loss', metrics['loss'])\ncontinue\n"
    output = debug(project, "--step", 8, typed=typed + "continue\n" * 9, env={"FAULT": "breakpoint"}).output
    assert "Step 8 begins. Steps 5 to 7 were as recorded.\n> " in output
    assert "-> misbehave(model, step)\n(Pdb) ('at', 8, 1)" in output
    assert "The experiment has returned. Steps 5 to 12 were as recorded." in output
    assert files_of(project) == before


def test_a_breakpoint_that_was_added_to_the_loss_afterwards(finished):
    project, _ = finished
    added = "    if len(x) == 2:  # always\n        breakpoint()\n    return error"
    with edited(project / "fit.py", "    return error", added):
        output = debug(project, typed="p ('at', x.shape)\nwhere\n" + "continue\n" * 24).output
    assert "/fit.py(16)loss_fn()" in output
    assert "('at', torch.Size([2, 4]))" in output
    assert "/toolkit/core/" not in output
    assert "rank.py" not in output
    assert output.count("(Pdb)") == 2 + 4 * 6, "once for each micro-batch, since no check repeats one"
    assert "Steps 9 to 12 were as recorded." in output


@pytest.mark.long
def test_other_edits_run_only_on_request_and_are_compared(finished):
    project, _ = finished
    with edited(project / "fit.py", "    return error", "    breakpoint()\n    return 2 * error"):
        recorded = debug(project).output
        working = debug(project, "--edited-source", typed="continue\n" * 24).output
    assert "Pass --edited-source" in recorded
    assert "(Pdb)" not in recorded
    assert "pass --step N" in recorded
    assert "Steps 9 to 12 were as recorded." in recorded
    assert f"Step 9 differs from the record: loss was {loss_at(project, 9)}" in working
    assert working.count("differs") == 1


def test_only_breakpoints_comments_and_layout_leave_a_program_the_same():
    program = b"def f(x):\n    y = g(x, 1)\n    return y\n"
    assert same_program(program, b"def f(x):\n    breakpoint()\n    y = g(\n  x, 1)  # why\n    return y\n")
    assert same_program(program, program.replace(b"    return", b"    if y.isnan(): breakpoint()\n    return"))
    for other in (b"y = 2; breakpoint()", b"if y: breakpoint(); y = 2", b"if y: breakpoint()\n    else: y = 2"):
        assert not same_program(program, program.replace(b"return", other + b"\n    return"))


def test_a_failed_run_opens_where_it_failed(tmp_path):
    fault = {"FAULT": "raise 7"}
    project, _ = trained(tmp_path, "+own_workers=1", env=fault, code=1)
    before = files_of(project)
    typed = "p ('at', step, wrong.shape)\ndown\np ('in', type(self).__name__)\nimport multiprocessing as m\n"
    output = debug(project, typed=typed + "p ('workers', m.active_children())\n", env=fault, code=1).output
    assert output.count("Traceback") == 1
    assert "Steps 5 to 6 were as recorded." in output
    assert "-> model(wrong)\n(Pdb) ('at', 7, torch.Size([5]))" in output
    assert "('in', 'Sequential')" in output
    assert "('workers', [])" in output
    assert files_of(project) == before


@pytest.mark.long
def test_steps_beyond_the_record_and_a_debugger_of_ones_own(tmp_path):
    project, done = trained(tmp_path, env={"FAULT": "pdb 3"}, code=2)
    assert f"the ranks have no terminal. Use: toolkit resume '{project / 'run'}' --debug --step 3" in done.stderr
    assert "('at', 3)" in debug(project, typed="p ('at', step)\nquit\n", env={"FAULT": "pdb 3"}).output
    assert "('at', 11)" in debug(project, "--step", 11, typed="p ('at', step)\n").output
    assert "the run ends at step 12" in debug(project, "--step", 13, code=2).stderr


@pytest.mark.parametrize("case", [long("extended"), long("ddp")])
def test_steps_that_one_process_would_take_otherwise_are_replayed_as_they_ran(tmp_path, case):
    overrides = {"extended": ["steps=5"], "ddp": ["nproc=3", "backend=ddp"]}[case]
    project, _ = trained(tmp_path, *overrides, "checkpoint.keep=1", "checkpoint.every=100")
    if case == "extended":
        toolkit("resume", "run", "steps=12", cwd=project)
    toolkit("branch", "run", "run_dir=branch", "steps=14", cwd=project)
    output = debug(project, "--step", 9, typed="p ('at', step)\ncontinue\n").output
    assert "('at', 9)" in output
    if case == "extended":
        assert "Steps 6 to 12 were as recorded." in output
    else:
        assert "Replaying steps 1 to 8 as they ran, with nproc=3" in output
        assert "may have other bits" in output
    assert "its parent's" in refused("resume", "branch", "--debug", "--step", 3, cwd=project)


def test_bad_requests_are_refused(finished):
    project, _ = finished
    for arguments, message in {
        "--step 3": "goes with --debug",
        "--debug --step 0": "count from 1",
        "--debug --step 13": "finished at step 12",
        "--debug nproc=2": "one process",
        "--debug seed=4": "seed: was 0, is 4",
    }.items():
        assert message in refused("resume", "run", *arguments.split(), cwd=project)


class Terminal:
    def __init__(self):
        self.ours, self.theirs = pty.openpty()

    def take(self):
        """As the controlling terminal of a new session, so that Ctrl-C is a signal."""
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def answer(self, typed, until=r"\(Pdb\) $"):
        os.write(self.ours, typed.encode())
        shown = ""
        while not re.search(until, re.sub(r"\x1b\[[\d?]*\w", "", shown)):
            assert select.select([self.ours], [], [], 200)[0], shown
            shown += os.read(self.ours, 2**16).decode()
        return shown


@pytest.mark.long
def test_on_a_terminal_with_ctrl_c(finished):
    (project, _), terminal = finished, Terminal()
    options = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs) | {"preexec_fn": terminal.take}
    with started("resume", "run", "--debug", "--step", 6, cwd=project, env={"FAULT": "spin 7"}, **options) as process:
        assert "misbehave(model, step)" in terminal.answer("")
        terminal.answer("until 43\n"), terminal.answer("next\n")
        assert repr(loss_at(project, 6)) in terminal.answer("p metrics['loss']\n")
        # readline misses a signal that comes between its prompt and its wait for a key.
        started_by_it = psutil.Process(process.pid).children(recursive=True)
        wait_until(lambda: all(each.status() != psutil.STATUS_RUNNING for each in started_by_it))
        assert "KeyboardInterrupt" in terminal.answer("\x03", until=r"Interrupt[^(]*\(Pdb\) $")
        terminal.answer("continue\n", until="spinning")
        assert "misbehave()" in terminal.answer("\x03")
        assert "(7, 'spin 7')" in terminal.answer("p step, fault\n")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 75
    os.close(terminal.ours), os.close(terminal.theirs)


@pytest.mark.long
def test_without_an_overlay_and_without_any_sandbox(finished):
    project, _ = finished
    with edited(project / "fit.py", "    return error", "    breakpoint()\n    return error"):
        before, typed = files_of(project), "continue\n" * 24
        assert "Steps 9 to 12 were as" in debug(project, typed=typed, **as_on_a_kernel_with("landlock")).output
        assert "--unprotected" in debug(project, code=2, **as_on_a_kernel_with("unprotected")).stderr
        assert "(Pdb)" in debug(project, "--unprotected", typed=typed, **as_on_a_kernel_with("unprotected")).output
        assert files_of(project) == before


@pytest.mark.long
def test_a_step_of_a_later_loop(tmp_path):
    (tmp_path / "folds.py").write_text(code_block("docs/guides/recipes.md", "for fold in range(3)"))
    (tmp_path / "folds.yaml").write_text("entry: folds.main")
    toolkit("train", "folds.yaml", "run_dir=run", "nproc=2", cwd=tmp_path)
    output = debug(tmp_path, "--step", 9, typed="p ('at', fold, step, len(scores))\ncontinue\n").output
    assert "('at', 1, 3, 1)" in output
    assert "Steps 7 to 18 were as recorded." in output


LIGHTNING = """\
import lightning, torch, toolkit.lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        return self.layer(batch).square().mean()
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(32, 2), 4)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def main(run):
    module = Module()
    toolkit.lightning.fit(run, module, max_steps=6)
"""


@pytest.mark.long
def test_a_step_of_an_adapters_loop(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "lit.py").write_text(LIGHTNING)
    (tmp_path / "lit.yaml").write_text("entry: lit.main")
    toolkit("train", "lit.yaml", "run_dir=run", "nproc=1", cwd=tmp_path)
    typed = "p ('at', run.step)\ntbreak Module.training_step\ncontinue\np ('in', index)\ncontinue\n"
    output = debug(tmp_path, "--step", 4, typed=typed).output
    assert "-> toolkit.lightning.fit(run, module, max_steps=6)\n(Pdb) ('at', 4)" in output
    assert "('in', 3)" in output
    assert "Steps 1 to 6 were as recorded." in output
