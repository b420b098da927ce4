"""Run a sweep's runs at the same time, each in a thread with its own share of the machine."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from toolkit.attempts.attempt import Ended
from toolkit.config.guarantee import REPEATABLE, guarantee_of
from toolkit.config.keys import Config
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.errors import ToolkitError
from toolkit.launcher.cluster import joined
from toolkit.launcher.placement import choose_device, place
from toolkit.launcher.share import Share, current_share, divide, using
from toolkit.launcher.stopping import stop_requests, stoppable


def shares_for(configs: Sequence[Config], jobs: int) -> list[Share]:
    """Refuses now what any of the runs would be refused later."""
    if joined.join():
        raise ToolkitError(
            "Under torchrun or srun, all ranks work on one run at a time. To run several side by side, start "
            "toolkit by itself, or use toolkit submit -m."
        )
    all_keys = list(map(toolkit_keys, configs))
    device = "cuda" if any(choose_device(keys) == "cuda" for keys in all_keys) else "cpu"
    shares = divide(jobs, device, all(keys.share_gpus for keys in all_keys))
    for config, keys in zip(configs, all_keys, strict=True):
        with using(share_of(config, shares[0])):
            nproc = place(config)[1]
        if guarantee_of(keys) == REPEATABLE and nproc != place(config)[1]:
            raise ToolkitError(
                f"backend={keys.backend} repeats only on one rank count, and a run would get fewer ranks beside "
                f"others than alone. Name the count, such as nproc={nproc}."
            )
    return shares


def share_of(config: Config, share: Share) -> Share:
    """A run whose bits depend on its rank count gets as many CPU ranks as it would alone."""
    return replace(share, cores=current_share().cores) if guarantee_of(toolkit_keys(config)) == REPEATABLE else share


def side_by_side(
    configs: Sequence[Config], run: Callable[[int], Ended], shares: list[Share]
) -> Iterator[tuple[int, Ended]]:
    """Each config's index and what `run` made of it, as they end. After a stop signal no other run starts."""
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    done: queue.SimpleQueue[tuple[int, Ended]] = queue.SimpleQueue()
    for index in range(len(configs)):
        waiting.put(index)

    def work(share: Share) -> None:
        with stoppable(), suppress(queue.Empty):
            while not requests():
                index = waiting.get_nowait()
                with using(share_of(configs[index], share)):
                    done.put((index, run(index)))

    with stop_requests() as requests, ThreadPoolExecutor(len(shares)) as pool:
        workers = [pool.submit(work, share) for share in shares]
        while not (all(each.done() for each in workers) and done.empty()):
            # Python runs signal handlers in this thread alone, so it must not sleep for long.
            with suppress(queue.Empty):
                yield done.get(timeout=0.05)
    for each in workers:
        each.result()
