"""fp16's dynamic loss scale. It moves on the summed gradient, which all ranks share, so it never depends on them."""

from toolkit.config.keys import Config
from toolkit.errors import ToolkitError


class LossScale:
    def __init__(self, settings: Config) -> None:
        """`settings` has the keys of DeepSpeed's `fp16` section. The defaults are those of torch's GradScaler."""
        self._fixed = bool(settings.get("loss_scale"))
        self._window: int = settings.get("loss_scale_window", 2000)
        self._least: float = settings.get("min_loss_scale", 1) or 1
        self._hysteresis: int = settings.get("hysteresis", 1)
        self.value = float(settings.get("loss_scale") or 2 ** settings.get("initial_scale_power", 16))
        self._good_steps = self._overflows = 0

    def update(self, overflowed: bool) -> None:
        if self._fixed:
            return
        if overflowed and self.value <= self._least:
            raise ToolkitError(
                f"The gradient overflows fp16 even at a loss scale of {self.value:g}. The run stopped and its "
                "checkpoints are untouched. Try precision=bf16, or a lower learning rate."
            )
        self._good_steps = 0 if overflowed else self._good_steps + 1
        self._overflows += overflowed
        if overflowed and self._overflows >= self._hysteresis:
            self.value = max(self.value / 2, self._least)
        elif self._good_steps >= self._window:
            self.value, self._good_steps, self._overflows = self.value * 2, 0, 0

    def state_dict(self) -> list[float]:
        return [self.value, self._good_steps, self._overflows]

    def load_state_dict(self, state: list[float]) -> None:
        self.value, self._good_steps, self._overflows = state[0], int(state[1]), int(state[2])
