"""The experiment that `toolkit.launch` makes of a function from a cell and its config."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from toolkit.config.clashes import CLASSES
from toolkit.config.compose import Experiment, compose_mapping
from toolkit.config.hydra_job import HydraJob
from toolkit.config.secrets.hiding import Secrets
from toolkit.notebook.cells import is_from_a_cell
from toolkit.notebook.module import CellsModule
from toolkit.notebook.secrets import secrets_of_variables
from toolkit.record.provenance.source import CELLS_MODULE


def is_from_a_notebook(main: Any, shell: Any) -> bool:
    """Under `%run -i`, a script has the kernel's variables too."""
    namespace, file = shell.user_global_ns, getattr(getattr(main, "__code__", None), "co_filename", "")
    is_a_variable = namespace.get(getattr(main, "__name__", "")) is main
    is_a_script = "__file__" in namespace and Path(file).name == Path(namespace["__file__"]).name
    return is_a_variable and is_from_a_cell(main) and not is_a_script


def notebook_experiment(shell: Any, function: str, config: DictConfig) -> Experiment:
    name, known = _notebook_name(shell), secrets_of_variables(shell.user_global_ns)
    experiment = compose_mapping(name, config, f"{CELLS_MODULE}.{function}", HydraJob(name), known)
    # The ranks look for a structured config's classes in the entry's module.
    classes = [each.partition(":") for _, each in experiment.config.get(CLASSES, [])]
    wanted = [function, *(inner.partition(".")[0] for module, _, inner in classes if module == "__main__")]
    module = CellsModule(shell, wanted, Secrets(known.values | experiment.secrets.values))
    cells = module.files(experiment.keys.source_limit_mb)
    return replace(experiment, secrets=module.secrets, cells=cells, notices=experiment.notices + module.notices())


def _notebook_name(shell: Any) -> str:
    """Jupyter and VS Code each tell the kernel in a way of their own, and other clients do not."""
    path = shell.user_global_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME", "")
    return Path(path).stem if str(path).endswith(".ipynb") else "notebook"
