"""Run the container's command as the owner of the working folder, with a home and caches that any uid can write."""

import os
import sys
from pathlib import Path

CACHES = Path("/cache")
# These do not follow XDG_CACHE_HOME.
OWN_CACHE_VARIABLES = {"CUDA_CACHE_PATH": "cuda", "TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_HOME": "triton"}


def become_owner_of(folder: Path) -> None:
    """Compose cannot learn the host user's uid, but the project's folder tells it."""
    status = folder.stat()
    if os.getuid() == 0 and status.st_uid != 0:
        # So that /dev/stdout can still be opened.
        for stream in filter(Path.is_fifo, (Path("/dev/stdout"), Path("/dev/stderr"))):
            os.chown(stream, status.st_uid, status.st_gid)
        os.setgroups([group for group in os.getgroups() if group != 0])
        os.setgid(status.st_gid)
        os.setuid(status.st_uid)


def provide_home_and_caches() -> None:
    cache = (CACHES if os.access(CACHES, os.W_OK) else Path("/tmp")) / str(os.getuid())
    cache.mkdir(mode=0o700, exist_ok=True)
    if not os.access(os.environ.get("HOME", ""), os.W_OK):
        os.environ["HOME"] = str(cache)
    # Without it, getpass.getuser() raises for a uid that has no name, and torch calls that.
    os.environ["USER"] = os.environ.get("USER") or str(os.getuid())
    os.environ.setdefault("XDG_CACHE_HOME", str(cache))
    for variable, name in OWN_CACHE_VARIABLES.items():
        os.environ.setdefault(variable, str(cache / name))


def prefer_checkout(folder: Path) -> None:
    """In a checkout of toolkit itself, the working files run, as they do from .venv."""
    if (folder / "toolkit" / "launcher").is_dir() and (folder / "requirements" / "pins.txt").is_file():
        paths = [str(folder), str(Path(__file__).with_name("checkout")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


if __name__ == "__main__":
    become_owner_of(Path.cwd())
    provide_home_and_caches()
    prefer_checkout(Path.cwd())
    command = sys.argv[1:] or ["bash"]
    try:
        # No shell or wrapper stays in between, so that signals reach the command.
        os.execvp(command[0], command)
    except OSError as error:
        print(f"error: '{command[0]}' cannot run ({error.strerror}). Try: toolkit train EXP", file=sys.stderr)
        sys.exit(127)
