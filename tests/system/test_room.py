"""Private interfaces stay in toolkit/system/."""

import ast
import re
import subprocess
import sys

from harness import ROOT

PRIVATE_MODULES = re.compile(r"ctypes|dis|gc|opcode|(.*\.)?_[a-z]\w*(\..*)?")
# Public in spite of their spelling.
DOCUMENTED = {"_exit", "_replace", "_asdict", "_fields", "_make"}
EXCEPTIONS = {
    "config/": "It is built on the internals of Hydra and OmegaConf. The doctor probes it as a whole.",
    "arithmetic/kernels/": "A recorded script loads it by its path, in an interpreter that may lack toolkit.",
    "commands/doctor_versions.py": "The image's build runs it before toolkit is there.",
    "lightning/": "The adapter uses toolkit's public names alone, and Lightning lets no other loop drive a module.",
    "transformers/": "The same holds for a Trainer.",
    "experiments/compiling.py": "Experiments use toolkit's public names alone, as a user's would.",
}
IN_THE_ROOM = {*re.findall(r'[."](_[a-z]\w+)', (ROOT / "toolkit/system/pytorch.py").read_text())}


def defined(node):
    match node:
        case ast.FunctionDef(name=name) | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
            return name
    return None


def private_names(node, own):
    """What it imports, or takes from an object that is not toolkit's. `own` has the names that toolkit defines."""
    match node:
        case ast.Import(names=names):
            return [each.name for each in names if PRIVATE_MODULES.fullmatch(each.name)]
        case ast.ImportFrom(module=module, names=names, level=0) if not module.startswith("toolkit"):
            paths = [module, *(f"{module}.{each.name}" for each in names)]
            return list(filter(PRIVATE_MODULES.fullmatch, paths))
        case ast.Attribute(value=ast.Name(id="self" | "cls")):
            return []
        case ast.Attribute(attr=name) if re.match(r"_[A-Za-z]", name) and name not in DOCUMENTED:
            return [name] if name in IN_THE_ROOM or name not in own else []
        case ast.Constant(value=str(name)) if name in IN_THE_ROOM:  # for getattr
            return [name]
    return []


def uses():
    sources = {
        str(path.relative_to(ROOT / "toolkit")): list(ast.walk(ast.parse(path.read_text())))
        for path in (ROOT / "toolkit").rglob("*.py")
        if path.parent.name != "system"
    }
    methods = {node.name for nodes in sources.values() for node in nodes if isinstance(node, ast.FunctionDef)}
    for path, nodes in sources.items():
        own = methods | set(map(defined, nodes))
        yield from (f"{path}:{node.lineno}: {name}" for node in nodes for name in private_names(node, own))


def test_no_other_folder_uses_a_private_name_and_each_exception_is_needed():
    found = list(uses())
    assert [each for each in found if not each.startswith(tuple(EXCEPTIONS))] == []
    assert [start for start in EXCEPTIONS if not any(each.startswith(start) for each in found)] == []


def test_the_parts_for_linux_and_python_load_no_library():
    modules = ", ".join(f"toolkit.system.{name}" for name in ("linux", "cpython", "bytecode", "host_memory"))
    subprocess.run([sys.executable, "-S", "-c", f"import {modules}"], cwd=ROOT, check=True)
