"""Follow docs/start/tutorial.md: its files, its commands, and the output that it shows."""

import re
import shlex

from harness import ROOT, assert_same_run, code_block, kill_9, started, toolkit, wait_until

PAGE = "docs/start/tutorial.md"


def transcript():
    """Each command of the page, with the lines shown under it."""
    for block in re.findall(r"```console\n(.*?)```", (ROOT / PAGE).read_text(), re.DOTALL):
        for entry in block.split("$ toolkit ")[1:]:
            command, *shown = entry.splitlines()
            yield shlex.split(command), shown


def without_numbers(text):
    """Numbers, ids and digests differ between machines, and the widths of columns with them."""
    return " ".join(re.sub(r"\b[0-9a-f]{8,}\b\.*|\d+(\.\d+)?", "N", text).split())


def kill_after_a_checkpoint(words, folder):
    with started(*words, cwd=folder) as process:
        wait_until(lambda: any(folder.glob("runs/second/checkpoints/step-*")), process)
        kill_9(process)
        return process.stdout.read() + "Killed"


def test_the_tutorial_goes_as_it_says(tmp_path):
    (tmp_path / "rings.py").write_text(code_block(PAGE, "def main"))
    # The page's run is long enough for a person to kill it. A test is quicker.
    config = code_block(PAGE, "entry:", language="yaml")
    (tmp_path / "rings.yaml").write_text(config.replace("steps: 2000", "steps: 250").replace("every: 200", "every: 30"))

    commands = list(transcript())
    assert {words[0] for words, _ in commands} == {"train", "ls", "resume", "verify", "diff"}
    for words, shown in commands:
        if "Killed" in shown:
            printed = kill_after_a_checkpoint(words, tmp_path)
        else:
            differs = "Can change the result (A -> B)" in shown
            printed = toolkit(*words, cwd=tmp_path, code=int(differs)).output
        # Which rank count a replay takes, and so how much of it fits the window, depends on the machine.
        for line in shown[-1:] if words[0] == "verify" else shown:
            assert line == "..." or without_numbers(line) in without_numbers(printed), printed

    assert_same_run(tmp_path / "runs/second", tmp_path / "runs/first")
