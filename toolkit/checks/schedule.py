"""When a check is made. Most slips show at once, so checks are dense at first and then rare."""


def is_watched(count: int) -> bool:
    """Whether the `count`th call in this process is watched for changes, which is cheap."""
    return count <= 24 or count % 100 == 0


def is_repeated(count: int) -> bool:
    """Whether some of its work is done again and compared, even if no change was seen."""
    return count in (1, 16) or count % 500 == 0


def is_surveyed(count: int) -> bool:
    """Whether all of the loop's variables are gone through after the `count`th step, as they are for a checkpoint."""
    return count <= 4 or count.bit_count() == 1
