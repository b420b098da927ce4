"""Whatever a loop does to what the set-up made, the stored changes bring a fresh set-up to the same state."""

import array
import copy
import dataclasses
import datetime
import enum
import io
import json
import logging
import random
import re
import sys
import threading
import tracemalloc
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from toolkit.config.secrets.hiding import Secrets, reveal
from toolkit.core.checkpoint.tensor_files import read_tensors, write_tensors
from toolkit.core.own_code import OwnCode
from toolkit.core.variables.decoding import Decoder
from toolkit.core.variables.encoding import Encoder
from toolkit.core.variables.entries import entry_of
from toolkit.core.variables.parts import ABSENT, children_of, put
from toolkit.core.variables.snapshot import Snapshot
from toolkit.errors import ToolkitError

OWN = OwnCode(f"{__name__}.main")
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=40)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """pytest may import a test file without listing it."""
    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__) or SimpleNamespace(**globals()))


def decode(stored, fresh):
    graph, tensors = stored

    def child_of(holder, step):
        return (fresh if holder is None else children_of(holder, OWN))[step]

    return Decoder(json.loads(json.dumps(graph)), tensors, child_of, torch.device("cpu"), reveal).roots()


def copied(value):
    encoder = Encoder([value], Snapshot(OWN, {}), {}, bytes)
    assert not encoder.refused
    return decode(encoder.finish(), {})[0]


def resumed(set_up, loop):
    """What the loop left, a fresh set-up with the stored changes, and the bytes that those took."""
    live, fresh = {"it": set_up()}, {"it": set_up()}
    snapshot = Snapshot(OWN, live)
    loop(live["it"])
    entries = [entry_of(change) for change in snapshot.changes()]
    encoder = Encoder([each.stored() for each in entries], snapshot, {}, bytes)
    assert not encoder.refused
    stored = encoder.finish()
    for each in [type(entries[0]).from_stored(*each) for each in decode(stored, fresh)]:
        put(each.holder, each.side, each.key, each.value)
    return live["it"], fresh["it"], sum(each.nbytes for each in stored[1].values())


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, pd.DataFrame):
        pd.testing.assert_frame_equal(one, other)
    elif isinstance(one, np.ndarray | np.generic) and not one.dtype.hasobject:
        assert (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    elif isinstance(one, dict):
        assert_same(list(one.items()), list(other.items()))
    elif isinstance(one, list | tuple | deque):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, set | frozenset):
        assert one == other
    else:
        assert repr(one) == repr(other)


KEYS = st.one_of(st.integers(), st.text(max_size=3), st.tuples(st.integers(), st.booleans()))
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.complex_numbers()),
    *(st.fractions(), st.decimals(allow_nan=False), st.datetimes(), st.timedeltas(), st.uuids(), st.sets(KEYS)),
    arrays.arrays(arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.lists(inner).map(deque) | st.dictionaries(KEYS, inner)
    ),
    max_leaves=12,
)


@SEEDED
@given(VALUES)
def test_any_value_comes_back(value):
    assert_same(copied(value), value)


@SEEDED
@given(VALUES, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 3), KEYS, VALUES), max_size=5))
def test_any_edits_come_back(first, edits):
    def containers(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | deque) else ()
        return [
            *([value] if isinstance(value, list | dict | deque) else []),
            *(each for part in inner for each in containers(part)),
        ]

    def loop(root):
        for where, how, key, value in copy.deepcopy(edits):
            target = (found := containers(root))[where % len(found)]
            if isinstance(target, dict):
                moved = next(iter(target), key)
                target[key if how % 2 else moved] = target.pop(moved, value) if how > 1 else value
            elif how and target:
                target.reverse() if how == 1 else target.pop() if how == 2 else target.__setitem__(0, value)
            else:
                target.append(value)
        root.append(None)

    assert_same(*resumed(lambda: [copy.deepcopy(first)], loop)[:2])


Pair = namedtuple("Pair", "left right")
Mode = enum.Flag("Mode", "READ WRITE")


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str


class Table(dict):
    def __setitem__(self, key, value):
        raise AssertionError("its own code ran")


def frame():
    columns = {
        "number": np.arange(3.0),
        "text": ["a", None, "c"],
        "class": pd.Categorical(["x", "y", "x"]),
        "when": pd.date_range("2020-01-01", periods=3, tz="Europe/Paris"),
        "gaps": pd.array([1, None, 3], "Int64"),
        "any": [[1], {"a": 2}, None],
    }
    return pd.DataFrame(columns, index=pd.MultiIndex.from_tuples([(0, "a"), (0, "b"), (1, "a")]))


@pytest.mark.parametrize(
    "value",
    [
        *(array.array("h", [1, 2]), bytearray(b"ab"), Fraction(1, 3), Decimal("0.10"), range(2, 9), slice(1, None)),
        *(datetime.datetime(2020, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")), datetime.time(1, tzinfo=datetime.UTC)),
        *(Path("a/b"), re.compile("a+", re.I), uuid.UUID(int=5), Mode.READ, Mode.READ | Mode.WRITE, ..., 10**5000 % 7),
        *(Pair(1, [2]), Key("k"), {Key("k"): 1}, Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1])),
        *(deque([1], 3), SimpleNamespace(a=1), Table(a=1), partial(max, 1, key=abs), np.tanh, torch.nn.functional.gelu),
        *(np.ma.masked_less(np.arange(4), 2), np.array([[1], "a"], object), np.array(["a", "bc"], "T"), np.dtype("f2")),
        *(torch.Size([1]), torch.bfloat16, torch.device("cpu"), torch.eye(2).to_sparse(), torch.ones(0, 2), torch.tanh),
        *(torch.nn.Parameter(torch.ones(2)), torch.ones(2, dtype=torch.cdouble).conj(), logging.getLogger("a.b")),
        *(frame(), frame()["when"], pd.Timestamp("2020-01-01", tz="UTC"), pd.NA, pd.date_range("2020", periods=2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_of_each_type_comes_back(value):
    assert_same(copied(value), value)


def test_generators_go_on_where_they_were():
    def draws(python, new, old, own):
        return python.gauss(), new.random(), new.spawn(1)[0].random(), old.randn(), torch.rand(1, generator=own).item()

    made = random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator().manual_seed(1)
    draws(*made)
    assert draws(*copied(made)) == draws(*made)
    assert copied([torch.default_generator, random.random.__self__]) == [
        torch.default_generator,
        random.random.__self__,
    ]


def test_shared_objects_cycles_views_and_strides_are_kept():
    ring, base, image = [], np.zeros(6), torch.randn(1, 3, 4, 4).to(memory_format=torch.channels_last)
    ring.append((ring, base))
    chain = None
    for _ in range(20_000):
        chain = [chain]
    ring, base, view, same_image, lock, chain = copied([ring, base, base[::2], image, threading.Lock(), chain])
    view += 1
    assert ring[0][0] is ring
    assert ring[0][1].tolist() == [1, 0] * 3
    assert same_image.stride() == image.stride()
    assert same_image.equal(image)
    assert lock.acquire(blocking=False)


def test_an_object_is_taken_apart_and_not_asked_to_pickle_itself():
    import gymnasium

    def walk(environments, steps):
        return [environments.step(np.array([step % 2, 1]))[0].tolist() for step in range(steps)]

    def set_up():
        environments = gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 2, "sync"))
        environments.reset(seed=0)
        return environments

    live, fresh, _ = resumed(set_up, partial(walk, steps=15))
    made_in_the_loop = copied(live)
    assert walk(live, 30) == walk(fresh, 30) == walk(made_in_the_loop, 30)


def test_a_librarys_closure_goes_on_serving_its_object():
    from torchmetrics import SumMetric

    (metric := SumMetric()).update(2.0)
    (twin := copied(metric)).update(3.0)
    assert (metric.compute(), twin.compute()) == (2, 5)


def edit_frame(table):
    table.loc[(0, "a"), "number"] = 7
    table["more"] = 1


@pytest.mark.parametrize(
    ("set_up", "loop", "view"),
    [
        (frame, edit_frame, pd.DataFrame.copy),
        (lambda: array.array("i", [0, 0]), lambda each: each.append(1), list),
        (lambda: np.ma.zeros(3), lambda each: each.__setitem__(1, np.ma.masked), np.ma.MaskedArray.tolist),
        (lambda: np.empty(2, object), lambda each: each.__setitem__(1, [1]), list),
        (lambda: OrderedDict(a=1, b=2), lambda each: each.move_to_end("a"), list),
        (lambda: Image.new("L", (2, 2)), lambda each: each.putpixel((0, 0), 9), Image.Image.tobytes),
        (io.StringIO, lambda each: each.write("text"), io.StringIO.getvalue),
        (Path(__file__).open, lambda each: each.readline(), lambda each: [each.readline(), each.close()]),
        (lambda: torch.ones(2, requires_grad=True), lambda each: each.sum().backward(), lambda each: each.grad),
        (lambda: torch.zeros(1).expand(3), lambda each: each[0].add_(1), torch.Tensor.tolist),
    ],
)
def test_an_edit_in_place_comes_back(set_up, loop, view):
    live, fresh, _ = resumed(set_up, loop)
    assert_same(view(fresh), view(live))


def test_a_few_edits_to_much_data_take_little_room():
    def set_up():
        return {"records": [{"seen": 0} for _ in range(50_000)], "table": np.zeros(2**23), "tensor": torch.zeros(2**23)}

    def loop(data):
        data["records"][40_000]["seen"] = data["table"][5_000_000] = data["tensor"][7] = 1
        data["records"].append({"seen": 2})

    live, fresh, size = resumed(set_up, loop)
    assert fresh["records"] == live["records"]
    assert (fresh["table"].nonzero()[0].tolist(), fresh["tensor"].nonzero().tolist()) == ([5_000_000], [[7]])
    assert size < 2.1 * 2**20


def test_many_small_arrays_cost_little_more_than_their_bytes(tmp_path):
    frames = list(map(np.copy, np.random.default_rng(0).random((20_001, 84), "float32")))
    transitions, size = [(old, 1, 0.5, new) for old, new in pairwise(frames)], 20_001 * 84 * 4
    tracemalloc.start()
    graph, tensors = Encoder([transitions], Snapshot(OWN, {}), {}, bytes).finish()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    write_tensors(file := tmp_path / "variables", tensors)
    assert file.stat().st_size + len(json.dumps(graph)) < 1.1 * size
    assert peak < 2.5 * size
    (back,) = decode((graph, read_tensors([file])), {})
    assert_same(back[-1], transitions[-1])
    assert back[0][3] is back[1][0]


def test_only_the_root_that_holds_a_native_object_is_refused():
    match = re.match("a", "a")
    assert Encoder([[1], {"deep": [[match]]}, "text"], Snapshot(OWN, {}), {}, bytes).refused == {1: match}


def test_only_the_root_that_refers_to_something_missing_is_lost():
    known = {"gone": [], "kept": []}
    stored = Encoder([[[known["gone"]]], [known["kept"]]], Snapshot(OWN, known), {}, bytes).finish()
    lost, found = decode(stored, fresh := {"kept": []})
    assert lost is ABSENT
    assert found[0] is fresh["kept"]


def test_a_checkpoint_cannot_make_a_call_of_its_choice(tmp_path):
    graph, tensors = Encoder([Fraction(1, 2)], Snapshot(OWN, {}), {}, bytes).finish()
    graph["forms"] = [["global", "operator:add"] if form[0] == "global" else form for form in graph["forms"]]
    with pytest.raises(ToolkitError, match="no data type"):
        decode((graph, tensors), {})


def test_a_secret_in_bytes_is_not_stored(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hf_notARealToken123")
    value = [b"\xffBearer hf_notARealToken123", bytearray(b"hf_notARealToken123")]
    stored = Encoder(
        [value], Snapshot(OWN, {}), {}, Secrets({"HUB_TOKEN": "hf_notARealToken123"}).hide_in_bytes
    ).finish()
    assert b"notAReal" not in stored[1]["bytes"].numpy().tobytes()
    assert decode(stored, {}) == [value]
