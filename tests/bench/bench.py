"""Measure toolkit beside a plain loop, hand-written DDP, Accelerate and Lightning: `make bench`."""

import argparse
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from toolkit.record.provenance import hardware

import adapted
import checks_cost
import costs
import large_data
import main_job
import memory
import recovery
import starting
import storing
import wide
from starting import OUR_FIRST_STEPS, OURS, PEERS, TOOLS, train

MODELS = ("mlp", "mipnerf_dyn", "transformer", "resnet")
TITLES = {"ddp": "DDP", "accelerate": "Accelerate", "lightning": "Lightning"}
TITLES |= {"one_piece": "One piece", "floor": "Floor", "over_gloo": "Over gloo"}
PARTS = ("steps", "sharded", "portable", "adapters", "memory", "bits", "costs", "checks", "store", "recovery")
PARTS += ("data", "main_job", "wide")
SECONDS_A_TURN = 0.2


def step_times(model, ranks, options, scratch, ours="toolkit", peers=None, **task):
    """The contenders take turns, in rotating order, so that a change in the machine's speed meets them all."""
    unsuited = {"over_gloo"} if ranks == 1 else {"one_piece", "over_gloo"} if options.size == "gpu" else {"one_piece"}
    peers = [peer for peer in peers or options.peers if peer not in unsuited]
    tools = [ours, *peers]
    task |= {"size": options.size, "clock": options.clock, "workers": options.workers}
    with starting.players(tools, model, ranks, scratch, **task) as players:
        for tool in set(OURS).intersection(tools):
            players[tool].seconds_a_step(OUR_FIRST_STEPS)
        warm = [(each.seconds_a_step(2), each.seconds_a_step(1))[1] for each in players.values()]
        steps, seconds = max(1, round(SECONDS_A_TURN / min(warm))), {tool: [] for tool in tools}
        for turn in range(options.rounds):
            for tool in tools[turn % len(tools) :] + tools[: turn % len(tools)]:
                seconds[tool].append(players[tool].seconds_a_step(steps))
    for peer in peers:
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(seconds[ours], seconds[peer], strict=True)])
        row = {"model": model, "ranks": ranks, "peer": peer, "ratio": ratio, "quartiles": [low, high]}
        for side, tool in (("our", ours), ("their", peer)):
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
    gpus = len(hardware.gpus()) if hardware.torch_build()["cuda"] else 0
    parser.add_argument(
        "--ranks", nargs="+", type=int, choices=range(1, 257), metavar="N", default=sorted({1, 2, gpus or 1})
    )
    parser.add_argument("--workers", type=int, default=0, help="that load each contender's data, for step times")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--kills", type=int, default=5, help="for recovery, each of which takes a minute and a half")
    parser.add_argument("--size", choices=["cpu", "gpu"], default="gpu" if gpus else "cpu", help="of the models")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()
    most_ranks = gpus or max(2, *options.ranks)
    print(
        f"On {', '.join(hardware.gpus()) or hardware.describe()['cpu']}, with torch {hardware.torch_build()['torch']}"
    )
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        if "steps" in options.parts:
            print_step_times(options, [ranks for ranks in options.ranks if ranks <= most_ranks], scratch)
        if "sharded" in options.parts and most_ranks > 1:
            print_sharded_step_times(options, min(max(2, *options.ranks), most_ranks), scratch)
        if "adapters" in options.parts:
            print_adapters_step_times(options, scratch)
        if "portable" in options.parts:
            print_portable_step_times(options, scratch)
        if "memory" in options.parts:
            print(f"\n{table_row('Backend', 'Rank 0, MB', 'The highest other rank, MB')}\n|---|---|---|")
            for name, first, others in memory.measure(scratch):
                print(table_row(name, f"{first:,.0f}", f"{others:,.0f}"), flush=True)
        if "bits" in options.parts and most_ranks > 1:
            print("\nEqual weights  after a resume  with other workers  on other ranks")
            for tool in ("toolkit", *(peer for peer in options.peers if peer in TOOLS)):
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
        if "data" in options.parts:
            print("\n    ours    other  ratio  (seconds)")
            for name, ours, other in large_data.measure(scratch):
                print(f"{ours:8.4g} {other:8.4g} {ours / other:6.2f}  {name}", flush=True)
        if "main_job" in options.parts:
            print_main_job(scratch)
        if "wide" in options.parts:
            print(f"\n{table_row('At the usual size', 'Seconds', 'At ten times that')}\n|---|---|---|")
            for name, usual, large in wide.measure(scratch):
                print(table_row(name, f"{usual:.1f}", f"{large:.1f}"), flush=True)
        if "store" in options.parts:
            print_store(options, scratch)
        if "recovery" in options.parts:
            print_recovery(options, min(2, most_ranks), scratch)


def print_step_times(options, rank_counts, scratch):
    print("\nOur time over each peer's, with its quartiles\n")
    print(table_row("Model", "Ranks", "Ours, ms", *(TITLES[peer] for peer in options.peers), "Peak MB: ours, DDP"))
    print("|---" * (4 + len(options.peers)) + "|")
    rows = []
    for model, ranks in itertools.product(options.models, rank_counts):
        if by_peer := {row["peer"]: row for row in step_times(model, ranks, options, scratch)}:
            rows += by_peer.values()
            ratios = (ratio_of(by_peer[peer]) if peer in by_peer else "" for peer in options.peers)
            peaks = "{our_peak_mb:.0f}, {their_peak_mb:.0f}".format(**by_peer["ddp"]) if "ddp" in by_peer else ""
            print(table_row(f"`{model}`", ranks, f"{rows[-1]['our_ms']:.3g}", *ratios, peaks), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")


def print_sharded_step_times(options, ranks, scratch):
    print(f"\n{table_row('Model', 'Ranks', '`fsdp`, ms', 'FSDP2')}\n|---|---|---|---|")
    # The deep one is large enough for our ranks to keep returning freed memory to the system.
    models = ("transformer", "deep_transformer", "resnet")
    for model in (each for each in models if each.removeprefix("deep_") in options.models):
        for row in step_times(model, ranks, options, scratch, "our_fsdp", ["fsdp2"]):
            print(table_row(f"`{model}`", ranks, f"{row['our_ms']:.3g}", ratio_of(row)), flush=True)


def print_adapters_step_times(options, scratch):
    print(f"\n{table_row('Tool and model', 'The adapter, ms', 'The tool, ms', 'Ratio')}\n|---|---|---|---|")
    for name in adapted.CASES:
        for row in step_times(name, 1, options, scratch, peers=["its own"], program="adapted.py"):
            print(table_row(name, f"{row['our_ms']:.3g}", f"{row['their_ms']:.3g}", ratio_of(row)), flush=True)


def print_portable_step_times(options, scratch):
    print(f"\n{table_row('Model', 'Native, ms', 'Portable, ms', 'Ratio')}\n|---|---|---|---|")
    for model in options.models:
        for row in step_times(model, 1, options, scratch, "portable", ["native"]):
            print(table_row(f"`{model}`", f"{row['their_ms']:.3g}", f"{row['our_ms']:.3g}", ratio_of(row)), flush=True)


def print_main_job(scratch):
    print(f"\n{table_row('Scene', 'PSNR by seed, dB', 'That of 0.2.0', 'CPU time, s', 'That of 0.2.0', 'Ratio')}")
    print("|---" * 6 + "|")
    for scene, *scores, ours, theirs in main_job.measure(scratch):
        cells = (f"{statistics.mean(each):.1f} ({', '.join(f'{one:.1f}' for one in each)})" for each in scores)
        print(table_row(scene, *cells, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"), flush=True)


def print_store(options, scratch):
    if not storing.can_run():
        print("\nThe object store is not timed, since no test server runs.")
        return
    print(f"\n{table_row('Model', 'A step, over a local run', 'The uploads, in CPU time')}\n|---|---|---|")
    for model in (each for each in ("mipnerf_dyn", "transformer") if each in options.models):
        row = storing.measure(model, options, scratch)
        print(table_row(f"`{model}`", ratio_of(row), f"{row['cpu_share']:.1%}"), flush=True)


def print_recovery(options, ranks, scratch):
    print(f"\n{table_row('Model', 'Useful time', 'From a kill to the next step', 'Lightning', 'Ratio')}")
    print("|---" * 5 + "|")
    for model in (each for each in ("mipnerf_dyn", "transformer") if each in options.models):
        useful, ours, theirs = recovery.measure(model, ranks, scratch, options.size, options.kills)
        cells = f"{useful:.0%}", f"{ours:.1f} s", f"{theirs:.1f} s", f"{ours / theirs:.2f}"
        print(table_row(f"`{model}`", *cells), flush=True)


def ratio_of(row):
    return "{ratio:.2f} ({quartiles[0]:.2f}\N{EN DASH}{quartiles[1]:.2f})".format(**row)


def table_row(*cells):
    """In Markdown."""
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    main()
