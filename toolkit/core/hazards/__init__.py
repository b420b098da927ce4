"""Where the run can make a program repeat, it does, and needs no check."""

import torch

from toolkit.core.hazards.alone import leave_accelerate_alone
from toolkit.core.hazards.files import give_workers_their_own_positions, sort_listings
from toolkit.core.hazards.own_seed import OwnSeed
from toolkit.core.hazards.seeding import intercept_seeding
from toolkit.core.hazards.unseeded import Unseeded


def remove_hazards(unseeded: Unseeded, own_seed: OwnSeed, device: torch.device) -> None:
    """For the rest of this process, and in its forks."""
    intercept_seeding(unseeded, own_seed)
    sort_listings()
    give_workers_their_own_positions()
    leave_accelerate_alone(device)
