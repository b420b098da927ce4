"""What an object store adds to a step. Two runs save every few seconds, and one of them uploads."""

import statistics
import sys
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))

import starting
from stores import HAS_A_SERVER, new_url

SECONDS_BETWEEN_SAVES = 5
TOOLS = ("saving", "stored")


def can_run():
    return HAS_A_SERVER


def measure(model, options, scratch):
    """The ratios of the step times, and the launcher's further CPU time as a share of the steps' time."""
    task = {"url": str(new_url()), "save_seconds": SECONDS_BETWEEN_SAVES}
    with starting.players(TOOLS, model, 1, scratch, size=options.size, clock=options.clock, **task) as players:
        children = psutil.Process().children()
        launchers = {tool: next(each for each in children if f'"{tool}"' in each.cmdline()[-1]) for tool in TOOLS}
        warm = min(each.seconds_a_step(starting.OUR_FIRST_STEPS) for each in players.values())
        steps, seconds, spent = round(SECONDS_BETWEEN_SAVES / warm), {}, dict.fromkeys(TOOLS, 0.0)
        for turn in range(options.rounds):
            for tool in TOOLS[:: -1 if turn % 2 else 1]:
                before = sum(launchers[tool].cpu_times()[:2])
                seconds.setdefault(tool, []).append(players[tool].seconds_a_step(steps))
                time.sleep(1)  # the turn's last upload must not run in the other's turn
                spent[tool] += sum(launchers[tool].cpu_times()[:2]) - before
    ratios = [ours / theirs for ours, theirs in zip(seconds["stored"], seconds["saving"], strict=True)]
    low, ratio, high = statistics.quantiles(ratios)
    share = (spent["stored"] - spent["saving"]) / (steps * sum(seconds["saving"]))
    return {"ratio": ratio, "quartiles": [low, high], "cpu_share": share}
