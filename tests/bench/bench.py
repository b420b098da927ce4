"""Measure toolkit beside hand-written DDP, Accelerate and Lightning: `make bench`."""

import argparse
import contextlib
import json
import statistics
import tempfile
from pathlib import Path

from toolkit.record.provenance import hardware

import checks_cost
import costs
from starting import PEERS, player, train

MODELS = ("mlp", "mipnerf_dyn", "transformer")
PARTS = ("steps", "bits", "costs", "checks")
SECONDS_A_TURN = 0.25


def step_times(model, ranks, peers, rounds, scratch):
    """The contenders take turns, in rotating order, so that a change in the machine's speed meets them all."""
    tools = ["toolkit", *peers]
    with contextlib.ExitStack() as stack:
        players = {tool: stack.enter_context(player(tool, model, ranks, scratch)) for tool in tools}
        warm = [(each.seconds_a_step(2), each.seconds_a_step(2))[1] for each in players.values()]
        steps, seconds = max(1, round(SECONDS_A_TURN / min(warm))), {tool: [] for tool in tools}
        for turn in range(rounds):
            for tool in tools[turn % len(tools) :] + tools[: turn % len(tools)]:
                seconds[tool].append(players[tool].seconds_a_step(steps))
    for peer in peers:
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(seconds["toolkit"], seconds[peer], strict=True)])
        row = {"model": model, "ranks": ranks, "peer": peer, "ratio": ratio, "quartiles": [low, high]}
        for side, tool in (("our", "toolkit"), ("their", peer)):
            row |= {f"{side}_ms": 1e3 * statistics.median(seconds[tool]), f"{side}_peak_mb": players[tool].memory / 1e6}
        yield row


def equal_bits(tool, scratch):
    """30 steps with dropout and augmentation on two ranks, against the same with one thing changed."""

    def digest(name, *legs, ranks=2, **options):
        folder = Path(scratch, f"{tool}-{name}")
        for steps in (*legs, 30):
            train(tool, "augmented", ranks, scratch, folder, steps, **options)
        return Path(f"{folder}.digest").read_text()

    straight = digest("straight")
    others = {
        "resumed": digest("resumed", 13),
        "workers": digest("workers", workers=2),
        "ranks": digest("ranks", ranks=1),
    }
    return {change: other == straight for change, other in others.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the rows of step times here")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--ranks", nargs="+", type=int, choices=[1, 2, 4], default=[1, 2])
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    most_ranks = (hardware.torch_build()["cuda"] and len(hardware.gpus())) or max(2, *options.ranks)
    print(
        f"On {', '.join(hardware.gpus()) or hardware.describe()['cpu']}, with torch {hardware.torch_build()['torch']}"
    )
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        if "steps" in options.parts:
            print_step_times(options, [ranks for ranks in options.ranks if ranks <= most_ranks], scratch)
        if "bits" in options.parts and most_ranks > 1:
            print("\nEqual weights  after a resume  with other workers  on other ranks")
            for tool in ("toolkit", *options.peers):
                print(
                    "{:13}  {:14}  {:18}  {}".format(
                        tool, *("yes" if each else "no" for each in equal_bits(tool, scratch).values())
                    ),
                    flush=True,
                )
        if "costs" in options.parts:
            print("\n    ours    other  ratio  (seconds)")
            for name, ours, other, ratio in costs.measure(scratch):
                print(f"{ours:8.4g} {other:8.4g} {ratio:6.2f}  {name}", flush=True)
        for ranks in (each for each in options.ranks if each <= most_ranks and "checks" in options.parts):
            print(f"\nThe checks' share of mipnerf_dyn's steps with nproc={ranks}")
            for name, share in checks_cost.measure(scratch, ranks).items():
                print(f"{share:8.2%}  {name}", flush=True)


def print_step_times(options, rank_counts, scratch):
    from toolkit.experiments.mipnerf_dyn.spheres import ensure_scene

    if "mipnerf_dyn" in options.models:
        ensure_scene(Path(scratch, "scene"))
    print("\nmodel        ranks  peer        our time / theirs   ms, ours and theirs   peak MB, ours and theirs")
    rows = []
    for model in options.models:
        for ranks in rank_counts:
            for row in step_times(model, ranks, options.peers, options.rounds, scratch):
                rows.append(row)
                line = "{model:12} {ranks:5}  {peer:10}  {ratio:.2f} ({quartiles[0]:.2f} to {quartiles[1]:.2f})"
                print(
                    (line + " {our_ms:9.2f} {their_ms:9.2f} {our_peak_mb:9.0f} {their_peak_mb:9.0f}").format(**row),
                    flush=True,
                )
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
