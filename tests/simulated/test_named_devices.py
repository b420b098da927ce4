"""A program may call `torch.set_default_device`, so toolkit names the device of each tensor that it makes."""

import ast

from torch.utils._device import _device_constructors

from harness import ROOT

NAMES = {f"torch.{each.__name__}" for each in _device_constructors()}


def test_each_new_tensor_names_its_device():
    files = [each for each in (ROOT / "toolkit").rglob("*.py") if "experiments" not in each.relative_to(ROOT).parts]
    assert [f"{file.relative_to(ROOT)}:{call.lineno}" for file in files for call in unnamed_in(file.read_text())] == []


def test_the_search_finds_one():
    assert [call.lineno for call in unnamed_in("torch.ones(1, device=d)\ntorch.zeros(2)")] == [2]


def unnamed_in(source):
    """But for the doctor's probes, which run in no experiment."""
    for statement in ast.parse(source).body if "torch." in source else ():
        if not any(ast.unparse(each).startswith("interface(") for each in getattr(statement, "decorator_list", ())):
            yield from filter(is_unnamed, ast.walk(statement))


def is_unnamed(node):
    function = node.func if isinstance(node, ast.Call) else None
    is_factory = isinstance(function, ast.Attribute) and f"{getattr(function.value, 'id', '')}.{function.attr}" in NAMES
    return is_factory and not {each.arg for each in node.keywords} & {"device", None}
