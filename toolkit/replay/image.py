"""Replay a run in the image that it was made in."""

from collections.abc import Callable
from pathlib import Path

from toolkit.config.compose import Experiment
from toolkit.config.keys import data_root
from toolkit.config.paths import Place
from toolkit.config.secrets.hiding import Secrets
from toolkit.errors import ToolkitError
from toolkit.launcher.container import engine as container_engine
from toolkit.launcher.container.run import run_in_image
from toolkit.record.find import known_as
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.image import describe_image
from toolkit.record.provenance.schema import read_provenance


def replay_in_image(
    original: RunFolder, arguments: list[str], run_dir: Place | None, say: Callable[[str], None]
) -> int | None:
    """The exit code of the toolkit command `arguments` in the run's image; None if it is to run right here."""
    manifest, config = original.read_manifest(), original.read_config()
    image = read_provenance(original)["image"]
    # By id where that is known: a name may since have moved to another build.
    wanted = image and (image["id"] or image["name"])
    if not (image and wanted) or describe_image():
        return None
    try:
        with container_engine.connected() as client:
            container_engine.find_image(client, wanted)
    except ToolkitError as error:
        say(f"Not as recorded: the replay runs outside the image {image['name'] or wanted}. {error}")
        return None
    say(f"Replaying in the run's image, {image['name'] or wanted}")
    project, root = Path(manifest.project), data_root(config)
    # The container is given each path that a config names, to read.
    named = [
        known_as(original),
        project,
        *([project / root] if root else []),
        *(word.partition("=")[2] for word in arguments),
    ]
    needs = {
        "device": manifest.attempts[-1].device,
        "run_dir": run_dir and str(run_dir),
        "recorded": config,
        "paths": list(map(str, named)),
    }
    return run_in_image(wanted, Experiment(manifest.name, needs, Secrets({})), arguments)
