"""Print `toolkit diff`."""

import argparse
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from toolkit.cli.terminal import say, say_table
from toolkit.record.diff.inputs import Difference, input_differences
from toolkit.record.diff.results import Results, compare_results
from toolkit.record.diff.sizes import Size, size_of_values
from toolkit.record.find import find_run
from toolkit.record.summary import Summary, reading
from toolkit.record.values import shorten, strict_json

_MOST_ENTRIES, _MOST_LINES, _WIDEST_VALUE, _WIDEST_LINE = 12, 30, 100, 200


def print_difference(options: argparse.Namespace) -> bool:
    """Returns whether the results differ."""
    a, b = find_run(options.a), find_run(options.b)
    with reading(a, b):
        results = compare_results(Summary.read(a), Summary.read(b), options.ignore)
        inputs = input_differences(a, b)
    if options.json:
        print(strict_json(_as_json(results, inputs)))
        return results.differ
    runs = {"A": results.a, "B": results.b}
    say_table([[key, run.id, run.name, run.status, str(run.path)] for key, run in runs.items()])
    decisive = [each for each in inputs if each.can_change_result]
    sections = {
        "Can change the result (A -> B)": list(_input_lines(decisive, options.all)),
        "Result": list(_result_lines(results, bool(decisive), options.all)),
        "Other differences (A -> B)": list(
            _input_lines([each for each in inputs if not each.can_change_result], options.all, hunks=options.all)
        ),
    }
    for title, lines in sections.items():
        if lines:
            say()
            say(title)
            for line in lines:
                say(f"  {line}")
    return results.differ


def _as_json(results: Results, inputs: list[Difference]) -> dict[str, Any]:
    about = ("id", "name", "path", "status", "step", "digest")
    step, values = results.first_differing_values or (None, {})
    inputs_found = results.other_inputs
    return {
        "a": {key: results.a.brief_json()[key] for key in about},
        "b": {key: results.b.brief_json()[key] for key in about},
        "results_differ": results.differ,
        "differences": [asdict(each) for each in inputs],
        "by_fingerprint": results.by_fingerprint,
        "first_divergent_step": results.first_divergent_step,
        "first_differing_values": {"step": step, "values": values} if values else None,
        "checkpoint_step": results.checkpoint_step,
        "differing_tensors": results.tensors,
        "differing_outputs": results.outputs.unequal,
        "sizes": {
            "first_values": _sizes_as_json(_sizes(values)),
            "last_values": _sizes_as_json(_sizes(results.last_differing_values)),
            "parts": _sizes_as_json(results.tensor_sizes.by_part),
            "tensors": _sizes_as_json(results.tensor_sizes.by_tensor),
        },
        "first_differing_inputs": inputs_found and {"step": inputs_found[0], "what": inputs_found[1]},
    }


def _sizes(values: dict[str, tuple[Any, Any]]) -> dict[str, Size | None]:
    return {name: size_of_values(*pair) for name, pair in values.items()}


def _sizes_as_json(sizes: dict[str, Size | None]) -> dict[str, Any]:
    return {name: size and asdict(size) for name, size in sizes.items()}


def _input_lines(differences: list[Difference], whole: bool, hunks: bool = True) -> Iterator[str]:
    width = max((len(each.kind) for each in differences), default=0)
    for kind, group in groupby(differences, lambda each: each.kind):
        entries = list(group)
        for each in entries if whole else entries[:_MOST_ENTRIES]:
            yield f"{kind:{width}}  {_describe(each, whole)}"
            if hunks:
                lines = [
                    line.expandtabs(4) if whole else shorten(line.expandtabs(4), _WIDEST_LINE) for line in each.lines
                ]
                yield from (f"{'':{width}}    {line}" for line in _first(lines, _MOST_LINES, whole))
        if not whole and len(entries) > _MOST_ENTRIES:
            yield f"{kind:{width}}  {_more(len(entries) - _MOST_ENTRIES)}"


def _describe(difference: Difference, whole: bool) -> str:
    if difference.kind in ("source", "data"):
        line = _first_changed_line(difference.lines)
        return _file_state(f"{difference.name}:{line}" if line else difference.name, difference.a, difference.b)
    return f"{difference.name}: {_pair(difference.a, difference.b, whole)}"


def _first_changed_line(hunks: list[str]) -> int | None:
    """Counted in B."""
    start = re.search(r"\+(\d+)", hunks[0]) if hunks else None
    return start and max(1, int(start[1]) + hunks[1].startswith(" "))


def _result_lines(results: Results, has_cause: bool, whole: bool) -> Iterator[str]:
    a, b, step = results.a, results.b, results.first_divergent_step
    weighed, has_weights = results.by_fingerprint, bool(a.fingerprint and b.fingerprint)
    if has_weights and not weighed:
        yield "The records' formats have different kinds of fingerprint, so logged values and checkpoints are compared."
    if step is not None:
        yield f"The {'weights' if weighed else 'runs'} first differ at step {step}."
    elif weighed:
        yield f"The weights are equal at every step up to {min(a.step, b.step)}."
    if a.step != b.step:
        yield f"A ends at step {a.step} and B at step {b.step}."
    if results.unfinished:
        yield " ".join(f"{key} has not finished." for key in results.unfinished)
    if results.first_differing_values:
        logged_step, values = results.first_differing_values
        yield f"Logged values first differ at step {logged_step}:"
        yield from _value_lines(values, whole)
        if has_weights and (step is None or not weighed):
            yield "If these are timings, leave them out with --ignore NAME."
        if results.last_differing_values and logged_step < a.step:
            yield "The latest values differ:"
            yield from _value_lines(results.last_differing_values, whole)
    if results.other_inputs:
        yield f"The {results.other_inputs[1]} first differ at step {results.other_inputs[0]}."
    if results.tensors:
        share = f"{len(results.tensors)} of {results.tensor_count}"
        yield f"{share} tensors differ in the checkpoints of step {results.checkpoint_step}:"
        # A model's own tensors say more than the optimizer's, which follow from them.
        names = sorted(results.tensors, key=lambda name: name.startswith("learners"))
        sizes = results.tensor_sizes
        lines = [_with_size(name, sizes.by_tensor[name]) for name in names]
        yield from (f"  {line}" for line in _first(lines, _MOST_ENTRIES, whole))
        yield from (f"Taken together, {part}: {size}" for part, size in sizes.by_part.items() if size)
    elif results.checkpoint_step is not None:
        yield f"All {results.tensor_count} tensors are equal in the checkpoints of step {results.checkpoint_step}."
    elif a.checkpoints and b.checkpoints:
        yield "The runs keep no checkpoint of one step that could name the tensors."
    yield from _output_lines(results, whole)
    if not results.differ:
        has_result = any(run.checkpoints or run.outputs or run.latest or run.step for run in (a, b))
        so_far = " so far" if results.unfinished else ""
        yield f"The results are the same{so_far}." if has_result else "Neither run has a result to compare."
    elif (step is not None or results.outputs.unequal) and not has_cause:
        yield "Nothing in the records explains this. Look for a clock, os.urandom or an unrecorded file."
        if a.arithmetic == b.arithmetic == "portable":
            yield "If the machines differ, look also at what numpy or Python computes, and at a library's formulas."
        if has_weights:
            yield f"To find the operation: toolkit verify {shlex.quote(str(b.path))} --locate"


def _value_lines(values: dict[str, tuple[Any, Any]], whole: bool) -> Iterator[str]:
    lines = [_with_size(f"{name}: {_pair(*values[name], whole)}", size) for name, size in _sizes(values).items()]
    return (f"  {line}" for line in _first(lines, _MOST_ENTRIES, whole))


def _with_size(text: str, size: Size | None) -> str:
    return f"{text}  ({size})" if size else text


def _output_lines(results: Results, whole: bool) -> Iterator[str]:
    found = results.outputs
    if unequal := found.unequal:
        yield f"{len(unequal)} of {len(unequal) + len(found.equal)} written files differ:"
        states = [f"{name} differs" for name in found.differing]
        states += [f"{name} is only in A" for name in found.only_in_a]
        states += [f"{name} is only in B" for name in found.only_in_b]
        yield from (f"  {line}" for line in _first(sorted(states), _MOST_ENTRIES, whole))
    elif found.equal or found.ignored:
        yield "The written files are equal" + (", but for those ignored." if found.ignored else ".")
    yield from found.remarks()


def _file_state(name: str, in_a: str | None, in_b: str | None) -> str:
    return f"{name} differs" if in_a and in_b else f"{name} is only in {'A' if in_a else 'B'}"


def _pair(a: Any, b: Any, whole: bool) -> str:
    spelt = [json.dumps(value, ensure_ascii=False) for value in (a, b)]
    if not whole and max(map(len, spelt)) > _WIDEST_VALUE:
        # Cut from the part that they share, so that what is shown does differ.
        shared = next((i for i, (x, y) in enumerate(zip(*spelt, strict=False)) if x != y), min(map(len, spelt)))
        skipped = max(0, shared - _WIDEST_VALUE // 4)
        spelt = [shorten("..." * bool(skipped) + text[skipped:], _WIDEST_VALUE) for text in spelt]
    return " -> ".join(spelt)


def _first(lines: Sequence[str], most: int, whole: bool) -> Sequence[str]:
    return lines if whole or len(lines) <= most else [*lines[:most], _more(len(lines) - most)]


def _more(count: int) -> str:
    return f"... and {count} more (--all shows them)"
