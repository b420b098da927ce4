"""The container image that this process runs in."""

import os
from pathlib import Path
from typing import cast

from toolkit.record.files import read_json
from toolkit.record.provenance.schema import Image

# A container cannot ask for its image's name and id, so whoever starts it passes them in.
NAME_VARIABLE, ID_VARIABLE = "TOOLKIT_IMAGE", "TOOLKIT_IMAGE_ID"
# Written by the Dockerfile. An image that builds on ours inherits it.
_DESCRIPTION = Path("/opt/toolkit/image.json")


def describe_image() -> Image | None:
    """None outside a container."""
    built = read_json(_DESCRIPTION) if _DESCRIPTION.is_file() else {}
    name, image_id = os.environ.get(NAME_VARIABLE) or None, os.environ.get(ID_VARIABLE) or None
    return cast(Image, {"name": name, "id": image_id, **built}) if built or name else None
