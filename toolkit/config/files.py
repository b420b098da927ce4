"""Find and read config files, in any form that users save."""

import json
import re
from copy import deepcopy
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import ScalarToken, YAMLError, scan

from toolkit.config.keys import Config
from toolkit.config.limits import MOST_CHARACTERS, MOST_LEVELS, Budget
from toolkit.errors import ToolkitError

BUILT_IN = Path(str(resources.files("toolkit.cfgs")))
DEFAULTS = "toolkit_defaults"
SUFFIXES = (".yaml", ".yml", ".json")
HPARAMS = "hparams.json"
# A no-break space, an ideographic one and their like: YAML takes them for letters.
_ODD_SPACE = r"[^\S\x00-\x7f\x85\u2028\u2029]"
_IN_PLACE_OF_A_SPACE = re.compile(rf"(^-?|:){_ODD_SPACE}|{_ODD_SPACE}(#|$)")


def find_config(name: str, folders: list[Path]) -> Path | None:
    """The file that `name` means, from the first folder that has one."""
    stem = name.removesuffix(Path(name).suffix) if name.endswith(SUFFIXES) else name
    for folder in folders:
        found = [path for suffix in SUFFIXES if (path := folder / (stem + suffix)).is_file()]
        if len(found) > 1:
            raise ToolkitError(f"'{stem}' could mean {found[0]} or {found[1]}. Rename or remove one of them.")
        if found:
            return found[0]
    return None


def config_names(folders: list[Path], group: str = "") -> list[str]:
    files = (path for folder in folders for path in (folder / group).glob("[!.]*") if path.suffix in SUFFIXES)
    return sorted({path.stem for path in files} - {DEFAULTS})


def read_config(path: Path) -> tuple[DictConfig, str]:
    """A YAML or JSON file's content, and its text."""
    budget = Budget(str(path))
    try:
        if path.stat().st_size > MOST_CHARACTERS:
            budget.refuse(f"is larger than {MOST_CHARACTERS // 10**6} MB")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            budget.add(data := json.loads(text, object_pairs_hook=_unique))
            content = OmegaConf.create(data)
        else:
            budget.add_yaml(text)
            content = OmegaConf.create(text)
            _refuse_no_break_spaces(path, text)
    except RecursionError:
        budget.spend(level=MOST_LEVELS + 1)
    except UnicodeDecodeError:
        raise ToolkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, YAMLError, OmegaConfBaseException) as error:
        advice = "Indent with spaces, not tabs." if "\\t" in str(error) else "Mend the file and try again."
        if isinstance(error, YAMLError) and (odd := re.search(_ODD_SPACE, text)):
            line = text.count("\n", 0, odd.start()) + 1
            advice += f" Line {line} has a no-break space or its like, which YAML takes for a letter."
        raise ToolkitError(f"{path} cannot be read: {_problem(error)}. {advice}") from None
    except AssertionError:  # OmegaConf's answer to a file that holds a lone number
        content = None
    if not isinstance(content, DictConfig):
        raise ToolkitError(f"{path} must hold 'key: value' pairs at its top level.")
    return content, text


def read_defaults() -> Config:
    return deepcopy(_defaults())


@cache
def _defaults() -> Config:
    return cast(Config, OmegaConf.to_container(read_config(BUILT_IN / f"{DEFAULTS}.yaml")[0]))


def _refuse_no_break_spaces(path: Path, text: str) -> None:
    """Text from a web page has them. A key would silently leave its section, and `false` would become text."""
    for token in scan(text) if re.search(_ODD_SPACE, text) else ():
        if isinstance(token, ScalarToken) and token.plain and (odd := _IN_PLACE_OF_A_SPACE.search(token.value)):
            raise ToolkitError(
                f"{path} has a no-break space or its like in line {token.start_mark.line + 1}: {odd[0]!a}. Type a "
                "plain space there, or put the text in quotes."
            )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"found duplicate key {key}")
        content[key] = value
    return content


def _problem(error: Exception) -> str:
    # YAML's own message quotes the line, which may hold a secret.
    mark = getattr(error, "problem_mark", None)
    return f"{getattr(error, 'problem', '')} (line {mark.line + 1})" if mark else str(error).splitlines()[0]
