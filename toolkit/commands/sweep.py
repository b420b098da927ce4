"""A sweep: one run for each combination of values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from pathlib import Path

from hydra.core.override_parser.types import Glob, Override, RangeSweep

from toolkit.attempts.attempt import Ended
from toolkit.commands.init_from import InitialWeights, pin_weights
from toolkit.commands.rank_zero import is_rank_zero, on_rank_zero
from toolkit.commands.resume import describe_outdated, outdated
from toolkit.commands.side_by_side import shares_for, side_by_side
from toolkit.commands.train import given_folder, train
from toolkit.config.compose import Experiment, compose, group_options
from toolkit.config.entry_process import end_entry_processes
from toolkit.config.keys import data_root, identity
from toolkit.config.loading import parse_override
from toolkit.config.paths import Url, typed_place
from toolkit.errors import ToolkitError
from toolkit.launcher.console import RUN_LABEL
from toolkit.launcher.supervisor import Outcome
from toolkit.launcher.warm import keeping_warm
from toolkit.record.folder import FAILED, FINISHED, RunFolder
from toolkit.record.provenance.source import Snapshot, take_snapshot

MOST_RUNS = 1000


@dataclass(frozen=True)
class Point:
    """`values` are the swept overrides that set this run apart."""

    values: list[str]
    experiment: Experiment
    snapshot: Snapshot
    weights: InitialWeights | None


def single(name: str, overrides: list[str], goes_on: bool) -> Point:
    experiment = compose(name, overrides)
    snapshot = take_snapshot(experiment.config, Path.cwd(), experiment.secrets)
    return Point([], experiment, snapshot, pin_weights(experiment, goes_on))


def expand(name: str, overrides: list[str]) -> list[Point]:
    """Before the first run starts, every config is checked, and the source and any initial weights are frozen."""
    parsed = [parse_override(text) for text in overrides]
    fixed = [str(each.input_line) for each in parsed if not each.is_sweep_override()]
    for text, each in zip(overrides, parsed, strict=True):
        if each.input_line != text and "," in text:  # Hydra could not parse it, so it became one text
            raise ToolkitError(
                f"The commas in '{each.key_or_group}' may separate values or belong to one. Put each value in "
                f"quotes: \"{each.key_or_group}='a','b'\"."
            )
    last = {each.get_key_element(): each for each in parsed}
    swept = {key: _choices(each, name, fixed) for key, each in last.items() if each.is_sweep_override()}
    if prod(map(len, swept.values())) > MOST_RUNS:
        raise ToolkitError(f"This sweep has more than {MOST_RUNS} runs. Split it into smaller ones.")
    points: dict[str, Point] = {}
    snapshots: dict[tuple[str, str | None], Snapshot] = {}
    known: dict[str, InitialWeights | None] = {}
    for num, values in enumerate(product(*swept.values())):
        experiment = compose(name, [*fixed, *values], num)
        config = experiment.config
        if (source := (experiment.keys.entry, data_root(config))) not in snapshots:  # it leaves the data out
            snapshots[source] = take_snapshot(config, Path.cwd(), experiment.secrets)
        weights = pin_weights(experiment, goes_on=True, known=known)
        shown = [experiment.secrets.hide_in_argument(value) for value in values]
        if twin := points.get(identity(config)):
            raise ToolkitError(
                f"'{' '.join(twin.values)}' and '{' '.join(shown)}' are the same experiment. Sweep over keys that can "
                "change a result. To try another rank count, use: toolkit reproduce RUN nproc=3"
            )
        points[identity(config)] = Point(shown, experiment, snapshots[source], weights)
    _give_each_a_folder(points)
    return list(points.values())


def run_sweep(points: list[Point], say: Callable[[str], None], jobs: int) -> Iterator[tuple[int, Ended]]:
    """Each point's index and how its run ended, `jobs` at a time.

    Finished runs are skipped and unfinished ones resumed. A failure ends one run; an interruption, the sweep.
    """
    end_entry_processes()

    def run(index: int) -> Ended:
        say(title_of(points, index))
        RUN_LABEL.set(" ".join(points[index].values))
        try:
            return _run_point(points[index], say)
        except ToolkitError as error:
            return Ended(RunFolder(Path()), Outcome(FAILED, str(error), str(error), bad_input=True))

    if (jobs := min(jobs, len(points))) > 1:
        configs = [point.experiment.config for point in points]
        yield from side_by_side(configs, run, shares_for(configs, jobs))
        return
    with keeping_warm(has_many_runs=len(points) > 1):
        for index in range(len(points)):
            yield index, (ended := run(index))
            if ended.outcome.stop_requested:
                return


def title_of(points: list[Point], index: int) -> str:
    return f"[{index + 1}/{len(points)}] {' '.join(points[index].values)}"


def _choices(override: Override, name: str, fixed: list[str]) -> list[str]:
    """One override for each of the values. A range is cut off once it is too long."""
    if not override.is_discrete_sweep():
        raise ToolkitError(f"'{override.key_or_group}' must list its values, as a,b,c or range(1,4).")
    if isinstance(sweep := override.value(), Glob):
        values = list(map(_as_text, sweep.filter(group_options(name, override.key_or_group, fixed))))
    elif isinstance(sweep, RangeSweep) and not sweep.step:
        values = []
    else:
        values = list(islice(override.sweep_string_iterator(), MOST_RUNS + 1))
    if not values:
        raise ToolkitError(
            f"'{override.input_line}' has no values to sweep over. A range counts up unless its step is negative, "
            "and glob() matches the files of a config group."
        )
    return [f"{override.get_key_element()}={value}" for value in values]


def _as_text(option: str) -> str:
    """The grammar would read the name of 50.yaml as a number."""
    return option if parse_override(f"a={option}").value() == option else repr(option)


def _run_point(point: Point, say: Callable[[str], None]) -> Ended:
    """An earlier run of other data or code stays as it is, and its result stays out of the table."""
    experiment = point.experiment
    earlier = given_folder(experiment, continue_twin=True) if is_rank_zero() else None
    stale = outdated(earlier, experiment, point.snapshot) if earlier and _would_be_reused(earlier) else []
    if earlier and stale:
        reason = describe_outdated(earlier, stale)
        if given_folder(experiment, continue_twin=False):
            refusal = f"{reason} Give the sweep another run_dir, or undo that."
            refused = Ended(earlier, Outcome(FAILED, refusal, refusal, bad_input=True))
            return on_rank_zero(experiment, point.snapshot, lambda: refused)
        say(f"{reason} Training anew.")
    return train(experiment, continue_twin=not stale, snapshot=point.snapshot, weights=point.weights)


def _would_be_reused(folder: RunFolder) -> bool:
    """A run that failed before its first checkpoint, or took no step, begins again with today's code and data."""
    if not folder.holds_a_run():
        return False
    status = folder.read_manifest().attempts[-1].status
    has_steps = status != FAILED and folder.metrics.exists() and folder.metrics.stat().st_size > 0
    return status == FINISHED or has_steps or bool(folder.checkpoints.newest_first())


def _give_each_a_folder(points: dict[str, Point]) -> None:
    """A `run_dir` becomes the parent of its runs, unless interpolation makes it differ for each."""
    distinct = len({point.experiment.keys.run_dir for point in points.values()}) == len(points)
    for key, point in points.items():
        config = point.experiment.config
        if (run_dir := point.experiment.keys.run_dir) and not (
            distinct and "${" in point.experiment.spelling["run_dir"]
        ):
            parent = typed_place(run_dir)  # a path keeps its spelling, such as a tilde
            name = f"{point.experiment.name}-{key[:10]}"
            config["run_dir"] = str(parent / name if isinstance(parent, Url) else Path(run_dir, name))
