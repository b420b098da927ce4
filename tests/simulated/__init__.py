"""A simulated GPU, `sim`. It computes on the CPU, and is as strict as CUDA or stricter.

For a command, pass the environment. The launcher then sees that many cards, so `device=auto` and `device=cuda` take
them, and `run.device` is `sim:N`:

    toolkit("train", "tricky", "device=cuda", "nproc=3", cwd=project, env=simulated.environment(cards=3))

Within a test, use the decorator. torch cannot forget a device, so the test's body runs in a fork:

    @simulated.in_a_fork(cards=2)
    def test_something(tmp_path):
        torch.ones(2, device="sim:1")

In a process of your own, call `simulated.install()`, or start it with `environment()`. `torch.sim` is the device's
module, `PrivateUse1` its dispatch key, and `simccl` its backend for collectives.

It raises an error for
- a tensor of the host or of another card among an operation's arguments, `.numpy()`, and products of integers;
- memory that two streams use without a wait between them, or that is freed without `record_stream`;
- the output of a collective that is used before its `wait`, and an input that is overwritten before it;
- collectives that differ between the ranks, that a rank never joins, or whose ranks share a card;
- any use in a fork, once the parent has used it.

A download with `non_blocking=True` holds 0xFF until the host has waited for it. With `memory=`, a card runs out of
memory, a convolution whose workspace does not fit gives other bits, and each kind of collective needs free memory
when it is first called.

As on CUDA, it has a generator of its own, autocast and foreach optimizers, and divides by a number of the host as a
product with its reciprocal. It has none of CUDA's kernels, no sparse tensors, and no `torch.Generator("sim")`. DDP,
DeepSpeed and inductor do not run on it.
"""

import functools
import os
import sys
import traceback
from multiprocessing import Pipe
from pathlib import Path

CARDS, MEMORY = "SIMULATED_CARDS", "SIMULATED_MEMORY"
_SITE = str(Path(__file__).with_name("site"))


def environment(cards=1, memory=None):
    """`memory` is each card's, in bytes."""
    settings = {CARDS: cards, MEMORY: memory}
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # which hides the real cards
        settings["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(cards)))
    path = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path} | {name: str(value) for name, value in settings.items() if value is not None}


def without_site(variables):
    """A fork that calls `install` does not need what `environment` has added for new interpreters."""
    path = os.pathsep.join(each for each in variables.get("PYTHONPATH", "").split(os.pathsep) if each != _SITE)
    return {name: value for name, value in (variables | {"PYTHONPATH": path}).items() if value or name != "PYTHONPATH"}


def install():
    """Give this process the driver and the device."""
    from simulated import backend, driver

    driver.install()
    backend.install()


def in_a_fork(**settings):
    """Decorates a test. The settings are those of `environment`."""

    def decorate(test):
        @functools.wraps(test)
        def forked(*arguments, **fixtures):
            run_in_forks(lambda _: test(*arguments, **fixtures), 1, **settings)

        return forked

    return decorate


def run_in_forks(function, count, **settings):
    """Call `function(number)` in `count` forks that have the device. Returns their results, or fails as they did."""
    import torch._dynamo  # noqa: F401  # each fork's first optimizer would import it again

    children = [_fork(functools.partial(function, number), settings) for number in range(count)]
    outcomes = [_outcome(*child) for child in children]
    failures = [failure for failure, _ in outcomes if failure]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]


def _fork(function, settings):
    reader, writer = Pipe(duplex=False)
    if pid := os.fork():
        writer.close()
        return pid, reader
    try:
        sys.modules["torch"].set_num_threads(1)  # the parent's threads have not come along
        os.environ.update(environment(**settings))
        install()
        writer.send((None, function()))
    except BaseException:
        writer.send((traceback.format_exc(), None))
    finally:
        sys.stdout.flush()
        os._exit(0)


def _outcome(pid, reader):
    try:
        return reader.recv()
    except EOFError:
        return "The fork died.", None
    finally:
        os.waitpid(pid, 0)
