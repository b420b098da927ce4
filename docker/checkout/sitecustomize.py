"""Take toolkit.cfgs from the checkout that toolkit comes from. It lies beside the package, off the import path."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path


class CheckoutConfigs:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name != "toolkit.cfgs" or not path:
            return None
        return spec_from_file_location(name, Path(path[0]).with_name("cfgs") / "__init__.py")


sys.meta_path.insert(0, CheckoutConfigs)
