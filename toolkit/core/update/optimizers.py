"""Several optimizers on one model, such as Muon and AdamW, act as one. So do their schedules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from toolkit.errors import ToolkitError


class Optimizers(Optimizer):
    """An optimizer with the groups of all its members, and also the list of those members."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = list(members)
        groups = [group for member in members for group in member.param_groups]
        parameters = [id(each) for group in groups for each in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise ToolkitError("Two of a learner's optimizers hold the same parameter. Give each parameter to one.")
        first, *others = (member.defaults for member in members)
        super().__init__(groups, {key: value for key, value in first.items() if all(key in each for each in others)})
        self.state = defaultdict(dict, {key: value for member in members for key, value in member.state.items()})
        self._share_state()

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self._members)

    def __getitem__(self, number: int) -> Optimizer:
        return self._members[number]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        held = [id(group) for member in self for group in member.param_groups]
        if held != [id(group) for group in self.param_groups]:
            raise ToolkitError(
                "A parameter group was added in the loop to a learner with several optimizers. Add it before the "
                "loop, and keep its parameters frozen until they should train."
            )
        for member in self:
            member.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._share_state()

    def _share_state(self) -> None:
        for member in self:
            member.state = self.state


class Schedules(list[Any]):
    def step(self) -> None:
        for each in self:
            each.step()

    def state_dict(self) -> dict[str, Any]:
        return {"schedules": [each.state_dict() for each in self]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for each, saved in zip(self, state["schedules"], strict=True):
            each.load_state_dict(saved)


def as_one_optimizer(name: str, made: Any) -> Optimizer:
    members = made if isinstance(made, list | tuple) else [made]
    for each in members or [made]:
        if not isinstance(each, Optimizer):
            found = "an empty list" if each == [] else type(each).__name__
            raise ToolkitError(f"The optimizer of '{name}' is {found}. Return a torch optimizer, or a list of them.")
    return made if isinstance(made, Optimizer) else Optimizers(members)


def as_one_schedule(made: Any) -> Any:
    """None in a list stands for an optimizer without a schedule."""
    return Schedules(each for each in made if each is not None) if isinstance(made, list | tuple) else made


def sort_groups(optimizer: Optimizer, model: nn.Module) -> None:
    """Put each group's parameters in the model's order. That of a set differs between ranks, and between runs.

    Sums, shards and checkpoints all follow the groups.
    """
    places = {id(each): place for place, each in enumerate(model.parameters())}
    for member in members_of(optimizer):
        for group in member.param_groups:
            numbers = [places.get(id(each), len(places)) for each in group["params"]]
            order = sorted(range(len(numbers)), key=numbers.__getitem__)
            if not _pairs_by_place(member, group):
                for key in group.keys() & {"params", "param_names"}:
                    group[key][:] = [group[key][number] for number in order]


def _pairs_by_place(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether it has a list of its own with an item for each parameter, which sorting would put out of step."""
    lengths = len(group["params"]), sum(len(each["params"]) for each in optimizer.param_groups)
    return any(
        isinstance(value, list) and value is not group["params"] and len(value) in lengths
        for key, value in (vars(optimizer) | group).items()
        if key not in ("param_groups", "param_names", "betas")
    )


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return list(optimizer) if isinstance(optimizer, Optimizers) else [optimizer]
