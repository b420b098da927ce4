"""The cards that the claims are tested on, and how a command is placed on them."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from toolkit.record.provenance import hardware

import harness
import simulated


@dataclass
class Machine:
    # cuda, sim, or cpu, which tests only the logic of the claims.
    kind: str
    cards: int
    folder: Path | None = None
    commands: int = 0

    @classmethod
    def of(cls, config):
        kind, cards = config.getoption("--device", None) or "sim", config.getoption("--cards", None)
        if cards is not None and (kind != "sim" or cards < 1):
            raise pytest.UsageError(
                f"--cards={cards} needs --device=sim and a number from 1 up. CUDA_VISIBLE_DEVICES chooses real cards."
            )
        if kind == "cuda" and not (hardware.gpus() and hardware.torch_build()["cuda"]):
            lacking = (
                "the NVIDIA driver shows no GPU" if hardware.torch_build()["cuda"] else "torch is built without CUDA"
            )
            raise pytest.UsageError(f"Here {lacking}. For simulated cards, pass --device=sim.")
        return cls(kind, {"cuda": len(hardware.gpus()), "sim": cards or 3, "cpu": 2}[kind])

    @property
    def device(self):
        """As a run records it."""
        return "cpu" if self.kind == "cpu" else "cuda"

    @property
    def one_rank(self):
        return [f"device={self.device}", "nproc=1"]

    @property
    def every_card(self):
        """Always NCCL, for the backends that promise their bits at one rank count only."""
        return [f"device={self.device}", f"nproc={self.cards}"]

    @property
    def many_ranks(self):
        """A rank on each card; or, since NCCL refuses two ranks on one card, three that share it over gloo."""
        return self.every_card if self.cards > 1 else self.three_ranks

    @property
    def three_ranks(self):
        return [f"device={self.device}", "nproc=3", "share_gpus=true"]

    def toolkit(self, *arguments, **options):
        return harness.toolkit(*arguments, **self._options(**options))

    def started(self, *arguments, **options):
        return harness.started(*arguments, **self._options(**options))

    def result(self, run):
        """The digest and the losses of a run that has finished on these cards."""
        summary = harness.show(self.folder / run)
        assert summary["status"] == "finished"
        assert {attempt["device"] for attempt in summary["attempts"]} == {self.device}
        assert summary["digest"]
        rows = harness.rows(self.folder / run)
        losses = [{name: value for name, value in row.items() if name.endswith("loss")} for row in rows]
        return summary["digest"], list(filter(None, losses))

    def was_resumed(self, run):
        return harness.show(self.folder / run)["attempts"][-1]["from_step"] > 0

    def _options(self, env=None, **options):
        self.commands += 1
        cards = simulated.environment(self.cards) if self.kind == "sim" else {}
        return {"cwd": self.folder, "env": cards | (env or {})} | options
