"""Give everything that some programs define another name, and names that sound as if they mattered."""

import ast
import builtins
import itertools

import numpy as np
import torch

# Words for printing, clocks and the run's own parts. A verdict that read the source would be misled by them.
MISLEADING = (
    *("write", "info", "debug", "close", "plot", "now", "monotonic", "perf_counter", "elapsed_time", "world_size"),
    *("get_world_size", "ctx", "writer", "logger", "timer", "eval", "vars", "pprint", "set_postfix", "rank"),
)
LIBRARIES = (torch.Tensor, torch.nn.Module(), torch.optim.SGD, np.ndarray, dict, list)


def rename(files):
    """Rewrites the files, line for line. Returns the new name of each old one."""
    trees = {file: ast.parse(file.read_text()) for file in files}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    methods = {node.name for each in classes for node in each.body if isinstance(node, ast.FunctionDef)}
    # A library calls these, or passes these, by name.
    fixed = methods & {"get_lr", "forward", "set_epoch", *(name for each in LIBRARIES for name in dir(each))}
    fixed |= set(dir(builtins)) | {"numpy"}
    fixed |= {node.arg for node in nodes if isinstance(node, ast.keyword)} | {"optimizer", "schedule"}
    fixed |= {(alias.asname or alias.name) for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    fixed |= {
        name
        for each in classes
        for node in each.body
        if not isinstance(node, ast.FunctionDef)
        for name in _stored(node)
    }
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    old = sorted((functions | arguments | {name for tree in trees.values() for name in _stored(tree)}) - fixed)
    fresh = itertools.chain(MISLEADING, (f"{word}_{number}" for number in itertools.count() for word in MISLEADING))
    names = dict(zip(old, (each for each in fresh if each not in old), strict=False))
    for file, tree in trees.items():
        for node in ast.walk(tree):
            for field in ("id", "arg", "name") if not isinstance(node, ast.Attribute) else ():
                if getattr(node, field, None) in names:
                    setattr(node, field, names[getattr(node, field)])
            if isinstance(node, ast.Attribute) and node.attr in methods & names.keys():
                node.attr = names[node.attr]
            if isinstance(node, ast.Nonlocal | ast.Global):
                node.names = [names.get(each, each) for each in node.names]
        file.write_text(ast.unparse(tree))
    return names


def _stored(tree):
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
