"""Gives a new interpreter the simulated driver and device, each once it imports what they belong to."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

_WAITING = {"toolkit.record.provenance.hardware": "simulated.driver", "torch": "simulated.backend"}


class _AfterImports:
    def find_spec(self, name, path, target=None):
        if name not in _WAITING or name in _being_found:
            return None
        _being_found.add(name)
        try:
            spec = find_spec(name)
        finally:
            _being_found.remove(name)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            import_module(_WAITING.pop(name)).install()

        spec.loader.exec_module = execute_and_install
        return spec


_being_found = set()
# By its path, so that the rest of tests/ cannot be imported.
_spec = spec_from_file_location("simulated", Path(__file__).parents[1] / "__init__.py")
sys.modules["simulated"] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["simulated"])
sys.meta_path.insert(0, _AfterImports())
if _hidden := PathFinder.find_spec(__name__, [each for each in sys.path if Path(each) != Path(__file__).parent]):
    _hidden.loader.exec_module(module_from_spec(_hidden))
