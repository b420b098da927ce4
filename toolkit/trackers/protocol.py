"""What a tracker's process and the launcher say to each other, and what each tracker must offer."""

from typing import NamedTuple, Protocol

from toolkit.record.metrics import Row

TENSORBOARD, WANDB = "tensorboard", "wandb"
TITLES = {TENSORBOARD: "TensorBoard", WANDB: "W&B"}
# The first word of a line from the process. Any other line is its library's, and goes to the log.
ALIVE, NOTICE, FAILURE = "@alive", "@notice", "@failure"


def tell(kind: str, text: str = "") -> None:
    print(kind, " ".join(text.split()), flush=True)


class Picture(NamedTuple):
    # The part of the run folder that it lies in.
    folder: str
    name: str
    suffix: str
    content: bytes


class Tracker(Protocol):
    # The last row that the tracker held when it was opened, as far as it keeps a row's values.
    held: Row | None

    def keeps(self, row: Row) -> Row:
        """The values of `row`, without its step, that this tracker stores, as it would give them back."""

    def send(self, step: int, values: Row, pictures: list[Picture]) -> None:
        """Store all of this or, if killed, none of it."""

    def flush(self) -> None: ...

    def close(self, status: str) -> None: ...
