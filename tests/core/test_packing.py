import json
import math
import os
import tempfile
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from toolkit import ToolkitError
from toolkit.config.secrets.hiding import Secrets, reveal
from toolkit.core.checkpoint.packing import map_text, pack, refill, unpack
from toolkit.core.checkpoint.staging import Staging
from toolkit.core.checkpoint.tensor_files import read_tensors, write_tensors
from toolkit.record.files import sha256_of


def round_trip(value):
    tensors = {}
    packed = json.dumps(pack(value, "state", tensors))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.safetensors")
        assert write_tensors(path, tensors) == sha256_of(path)
        return unpack(json.loads(packed), read_tensors([path]), torch.device("cpu"))


def test_state_comes_back_with_its_types():
    shared = torch.arange(6.0).view(2, 3)
    state = {
        1: (0.1, None, -math.inf, 2**80),
        "1": [Counter({30: 1}), {"tensor": "text"}, deque([1], 3), {4}, b"\0", torch.float16],
        (2, 3): [np.float32(0.1), np.float64(0.1), np.arange(3)[::-1], shared, shared.T, torch.tensor(True)],
    }
    assert repr(round_trip(state)) == repr(state)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_tensors_that_safetensors_lacks_come_back_too():
    dense = torch.eye(4).roll(1, 0)
    repeated = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    sparse = [dense.to_sparse(), repeated, dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2))]
    state = [*sparse, torch.randn(2, 3, dtype=torch.complex128).conj(), np.array([1 + 2j]), torch.empty(0, 2)]
    back = round_trip(state)
    assert repr(back) == repr(state)
    assert [each.is_coalesced() for each in back[:2]] == [True, False]


def test_a_tensor_without_elements_to_store_is_refused_by_its_path():
    with pytest.raises(ToolkitError, match="'state/later' is a meta Tensor"):
        pack({"later": torch.empty(2, device="meta")}, "state", {})


def test_an_object_is_refused_by_its_path():
    with pytest.raises(ToolkitError, match="'state/hooks/0' is function"):
        pack({"hooks": [lambda: 0]}, "state", {})


def test_all_text_is_mapped_but_the_name_of_a_stored_tensor():
    packed = {"tensor": "kept", "state": pack(torch.ones(1), "name", {})}
    assert map_text(str.upper, packed) == {"tensor": "KEPT", "state": {"tensor": "name", "on_gpu": False}}


def test_staging_memory_is_used_again_and_never_by_two_at_once():
    staging, first, second = Staging(), torch.randn(600, 500).T, torch.randn(500, 600)
    for _ in range(2):
        staging.begin(first.nbytes + second.nbytes)
        copies = staging.copy([first, second])
        stored = safetensors.torch.load(safetensors.torch.save(dict(zip("ab", copies, strict=True))))
        assert torch.equal(stored["a"], first)
        assert torch.equal(stored["b"], second)
        staging.release()
    staging.begin(first.nbytes + second.nbytes)
    assert staging.copy([first])[0].data_ptr() in {each.data_ptr() for each in copies}


def test_a_tracked_dict_is_refilled_under_all_its_names():
    baseline, history = torch.nn.Parameter(torch.zeros(())), [9, 9, 9]
    live = {"baseline": baseline, "history": history, "stale": 1, "counts": Counter()}
    refill(live, round_trip({"baseline": torch.tensor(2.0), "history": [1, 2], "counts": Counter(a=1), "new": 3}))
    assert (baseline.item(), history) == (2, [1, 2])
    assert live == {"baseline": baseline, "history": [1, 2], "counts": Counter(a=1), "new": 3}


def test_a_secret_within_bytes_is_hidden_and_comes_back(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hünter-Zq7")
    secrets, state = Secrets.named_by({}), {"header": b"\xff\x00<secret:" + "hünter-Zq7".encode() + b"\xc3"}
    hidden = map_text(secrets.hide, pack(state, "state", {}))
    stored = unpack(hidden, {}, torch.device("cpu"))["header"]
    assert b"Zq7" not in stored
    assert stored == secrets.hide_in_bytes(state["header"])
    revealed = map_text(lambda text: os.fsdecode(reveal(os.fsencode(text))), hidden)
    assert unpack(revealed, {}, torch.device("cpu")) == state
