"""The short report with which `make test-gpu` ends. It names no user, host or path, so that it can be handed on."""

import platform
import time
from collections import Counter
from importlib import metadata

import pytest

import toolkit
from toolkit.record.provenance import hardware, machine
from toolkit.record.provenance.toolkit_code import installed_hash


class Report:
    def __init__(self, cards, path):
        self._machine, self._path, self._began = cards, path, time.monotonic()
        self._claims = {}

    def pytest_runtest_logreport(self, report):
        claim = self._claims.setdefault(report.nodeid, {"claim": report.nodeid, "outcome": "passed", "seconds": 0})
        claim.update(report.user_properties)
        claim["seconds"] += report.duration if report.when == "call" else 0
        if report.failed:
            claim |= {"outcome": "FAILED", "detail": f"See {report.nodeid}"}
        elif report.skipped:
            claim |= {"outcome": "skipped", "detail": report.longrepr[2].removeprefix("Skipped: ")}

    def pytest_sessionfinish(self, exitstatus):
        self._was_cut_short = exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)

    def pytest_unconfigure(self):
        """So that it comes after all that pytest prints."""
        if self._claims:
            text = "\n".join(["", *self._hardware(), "", *self._outcomes(), *self._step_times(), "", self._sum(), ""])
            self._path.write_text(text.lstrip())
            print(f"{text}This report is saved in {self._path}.")

    def _hardware(self):
        found, build, cards = hardware.describe(), hardware.torch_build(), self._machine.cards
        real = ", ".join(f"{count} x {name}" for name, count in Counter(found["gpus"]).items())
        gpus = {
            "cuda": f"{real}, driver {found['nvidia_driver'] or 'unknown'}",
            "sim": f"none: {cards} simulated on the CPU",
            "cpu": "none: only the logic of the claims was tested, on the CPU",
        }
        libraries = [
            f"Python {platform.python_version()}",
            f"torch {build['torch']}",
            f"CUDA {build['cuda'] or 'none'}",
        ]
        names = (name for name in machine.packages() if name.startswith(("nvidia-nccl", "nvidia-cudnn-cu", "triton")))
        yield f"toolkit    {toolkit.__version__} ({installed_hash()[:12]})"
        yield f"GPUs       {gpus[self._machine.kind]}"
        yield f"Host       {found['cpu']}, {found['cores']} cores, {found['memory_bytes'] / 2**30:.0f} GiB"
        yield f"System     {found['platform']}"
        yield f"Libraries  {', '.join([*libraries, *(f'{name} {metadata.version(name)}' for name in names)])}"
        if self._machine.kind != "cpu":
            many = (
                f"{cards}, one on each card" if cards > 1 else "3 that share the card over gloo, so NCCL is not tested"
            )
            yield f"Many ranks {many}"

    def _outcomes(self):
        for _, each in sorted(self._claims.items()):
            detail = f" ({each['detail']})" if each.get("detail") else ""
            yield f"{each['outcome']:7} {each['seconds']:4.0f} s  {each['claim'].rstrip('.')}{detail}"

    def _step_times(self):
        for times in filter(None, (each.get("step_times") for each in self._claims.values())):
            yield f"\n{'Step on one card':24}{'toolkit':>12}{'by hand':>12}{'ratio':>7}"
            for model, each in times.items():
                ours, plain = 1e3 * each["toolkit"], 1e3 * each["by_hand"]
                yield f"{model:24}{ours:9.2f} ms{plain:9.2f} ms{ours / plain:7.2f}"
            if self._machine.kind != "cuda":
                yield "These times say nothing about a GPU."

    def _sum(self):
        counts = Counter(each["outcome"].lower() for each in self._claims.values())
        commands = sum(each.get("commands", 0) for each in self._claims.values())
        outcomes = ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "skipped"))
        ending = " It was cut short." if self._was_cut_short else ""
        return f"{outcomes}, with {commands} commands in {time.monotonic() - self._began:.0f} s.{ending}"
