"""A process that imports the entry's module, for a config that needs what the import registers.

The launcher cannot import it: the module loads torch, and the user's code. The entry itself is never called here.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from toolkit.config.keys import split_entry
from toolkit.errors import ToolkitError

T = TypeVar("T")

IMPORTING_ENTRY = "TOOLKIT_IMPORTING_ENTRY"
# A sweep's configs share one import.
_processes: dict[tuple[str, Path], "subprocess.Popen[bytes]"] = {}


def call_after_import(entry: str, function: Callable[..., T], *arguments: Any) -> T:
    """Raises ImportError if the module cannot be imported."""
    if (key := (entry, Path.cwd())) not in _processes:
        command = [sys.executable, "-P", "-B", "-m", __name__, entry]
        _processes[key] = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | {IMPORTING_ENTRY: "1"}
        )
    process = _processes[key]
    assert process.stdin
    assert process.stdout
    try:
        pickle.dump((function, arguments), process.stdin)
        process.stdin.flush()
        answer = pickle.load(process.stdout)
    except (EOFError, BrokenPipeError):
        answer = ImportError(f"its process ended with the status {process.wait()}")
    if isinstance(answer, Exception):
        end_entry_processes()
        raise answer
    return answer  # type: ignore[no-any-return]


def end_entry_processes() -> None:
    """Frees their memory for the ranks."""
    while _processes:
        with contextlib.suppress(BrokenPipeError), _processes.popitem()[1] as process:
            process.kill()


def _import(entry: str) -> ImportError | None:
    """As a rank will, which also shows what the import prints."""
    here, (script, module, _) = Path.cwd(), split_entry(entry)
    sys.path[:0] = [*([str(Path(script).absolute().parent)] if script else []), str(here)]
    sys.argv = ["toolkit"]
    try:
        import_module(module)
    except BaseException as error:
        return ImportError(traceback.format_exception_only(error)[-1].strip().splitlines()[0])
    os.chdir(here)
    return None


def _serve(entry: str) -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):  # the output may hold secrets
        os.dup2(nowhere, descriptor)
    failure = _import(entry)
    while requests.peek():
        function, arguments = pickle.load(requests)
        try:
            answer = failure or function(*arguments)
        except ToolkitError as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
    os._exit(0)  # the module may have started threads


if __name__ == "__main__":
    _serve(sys.argv[1])
