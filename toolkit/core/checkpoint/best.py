"""Put the best checkpoint's weights back into the models, once the loop is over."""

from toolkit.core.checkpoint.restore import Restore
from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.recorder import Recorder
from toolkit.errors import ToolkitError
from toolkit.protocol.job import TRAIN
from toolkit.record.checkpoints import Checkpoint


def load_best(context: Context, state: RunState, recorder: Recorder | None, step: int) -> int:
    """Returns the step of the weights. All ranks must call it, and rank 0 has the `recorder`."""
    if context.job.mode != TRAIN:  # the command has restored the best, or the one that its user chose
        return step
    with context.events.patient():
        best = recorder.turn_to_best() if recorder else None
        if best and (damage := best.damage()):
            raise ToolkitError(f"The best checkpoint, {best.path}, is damaged: {damage}. Restore it from a copy.")
        path = context.world.gather("run.load_best", best.path if best else None)[0]
        if path is None:
            return step
        Restore(context, state, path).weights_alone()
    return Checkpoint.in_folder(path).step
