"""Find the working files that differ from a run's source only by breakpoints, and so can run in its place."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.attempts.recorded import working_folder
from toolkit.errors import ToolkitError
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.originals import original
from toolkit.replay.account import edited_files


@dataclass
class Edits:
    # By their names in the record's copy.
    only_breakpoints: dict[str, Path] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)


def edits_since(folder: RunFolder) -> Edits:
    edits = Edits()
    for name, working in edited_files(folder, working_folder(folder.read_manifest())).items():
        try:
            is_same = working.suffix == ".py" and same_program(original(folder, name, working), working.read_bytes())
        except (ToolkitError, SyntaxError, ValueError):  # the copy lacks a secret, or the edit is unfinished
            is_same = False
        if is_same:
            edits.only_breakpoints[name] = working
        else:
            edits.others.append(working)
    return edits


def same_program(a: bytes, b: bytes) -> bool:
    """But for comments, layout, `breakpoint()`, and an `if` that holds nothing else."""
    return len({ast.dump(_WithoutBreakpoints().visit(ast.parse(each))) for each in (a, b)}) == 1


class _WithoutBreakpoints(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        match self.generic_visit(node):
            case ast.Expr(value=ast.Call(func=ast.Name(id="breakpoint"))) | ast.If(body=[], orelse=[]):
                return None
        return node
