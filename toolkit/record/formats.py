"""What older run folders need. No other module compares versions of the format.

0.1.0 wrote format 1, and 0.2.0 format 2. A run keeps the format that it began with, also when it is resumed or
reproduced, so that it comes to the bits that it would have had.
"""

from dataclasses import dataclass

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Format:
    version: int

    @property
    def has_plain_fingerprint(self) -> bool:
        """A row's fingerprint comes from plain sums of the weights' bits, and not from checksums."""
        return self.version < 2

    @property
    def extends_with_new_settings(self) -> bool:
        """When `steps` is raised, what the set-up derives from it replaces what the checkpoint held."""
        return self.version >= 2

    @property
    def removes_hazards(self) -> bool:
        """Unseeded generators get seeds, and folders' listings and optimizers' groups get a fixed order."""
        return self.version >= 3

    @property
    def refuses_side_effects(self) -> bool:
        """On several ranks. An older run was allowed to begin with them, so it may end, with a doubt."""
        return self.version >= 3

    @property
    def refuses_doubtful_initial_weights(self) -> bool:
        """`init_from` refuses ties of unequal weights, computed weights and stale adapters."""
        return self.version >= 3

    @property
    def pairs_adapter_copies(self) -> bool:
        """`init_from` sees through the copies that PEFT keeps of its `modules_to_save`."""
        return self.version >= 3

    @property
    def keeps_config_classes(self) -> bool:
        """A structured config reaches the experiment with its classes, and not as plain data."""
        return self.version >= 3
