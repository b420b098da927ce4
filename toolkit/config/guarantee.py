"""What a run promises about its bits."""

from toolkit.config.keys import Config

EXACT, REPEATABLE, RECORDED = "exact", "repeatable", "recorded"

# Raised by any change to toolkit that alters a run's bits: random streams, sample order, the gradient's sum.
NUMERICS_VERSION = 1


def guarantee_of(config: Config) -> str:
    return EXACT if config["backend"] == "exact" else REPEATABLE
