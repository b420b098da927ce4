"""Random matrices say little about accuracy, so these take real weights and real inputs."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image

from harness import SHARED, needs_shared

pytestmark = [pytest.mark.long, needs_shared]
TEXT = SHARED / "data/tinyshakespeare/input.txt"
SCENES = [SHARED / "data/nrnerf_hand/train", SHARED / "data/chair/train"]


def pretrained(kind, name):
    transformers = pytest.importorskip("transformers")
    try:
        return getattr(transformers, kind).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face hub: {error}")


def gradient(model, loss_of, dtype):
    model = copy.deepcopy(model).to(dtype)
    loss_of(model, dtype).backward()
    return np.concatenate([each.grad.numpy().ravel() for each in model.parameters()])


def assert_accurate(model, loss_of, portable):
    wanted, native = (gradient(model, loss_of, each) for each in (torch.float64, torch.float32))
    with portable():
        ours = gradient(model, loss_of, torch.float32)
    error, natives = (np.linalg.norm(each - wanted) / np.linalg.norm(wanted) for each in (ours, native))
    print(f"The gradient is off by {error:.1e}, and by {natives:.1e} with native arithmetic.")
    assert 0 < error <= max(3e-4, natives)


def test_the_gradient_of_distilgpt2(portable):
    model, tokenizer = (pretrained(each, "distilbert/distilgpt2") for each in ("AutoModelForCausalLM", "AutoTokenizer"))
    tokens = tokenizer(TEXT.read_text()[:3000], return_tensors="pt").input_ids[:, :201]

    def loss_of(model, dtype):
        return torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits[0], tokens[0, 1:])

    assert_accurate(model.eval(), loss_of, portable)


@pytest.mark.parametrize("is_training", [False, True])
def test_the_gradient_of_resnet_50(portable, is_training):
    model = pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    paths = [sorted(each.rglob("*.[pj][np]g"))[0] for each in SCENES]
    pictures = np.stack([np.array(Image.open(each).convert("RGB").resize((224, 224))) for each in paths])
    pictures = ((torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225).contiguous()

    def loss_of(model, dtype):
        return torch.nn.functional.cross_entropy(model(pictures.to(dtype)).logits, torch.arange(len(pictures)))

    assert_accurate(model.train(is_training), loss_of, portable)
