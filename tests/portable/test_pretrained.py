"""Random matrices say little about accuracy, so these take real weights and real inputs."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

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


def gradient(model, loss_of, batch):
    model.zero_grad()
    loss_of(model, batch).backward()
    return np.concatenate([each.grad.numpy().ravel() for each in model.parameters()])


def assert_accurate(model, loss_of, batches, portable):
    """On average over the batches, since one activation on the other side of its ReLU can decide a single one."""
    in_float64, ours, natives = copy.deepcopy(model).double(), [], []
    for batch in batches:
        wanted = gradient(in_float64, loss_of, batch)
        natives.append(np.linalg.norm(gradient(model, loss_of, batch) - wanted) / np.linalg.norm(wanted))
        with portable():
            ours.append(np.linalg.norm(gradient(model, loss_of, batch) - wanted) / np.linalg.norm(wanted))
    for name, errors in (("Portable", ours), ("Native", natives)):
        print(f"\n{name} is off by {np.mean(errors):.1e} on average:", *(f"{each:.1e}" for each in errors))
    assert 0 < np.mean(ours) <= max(3e-4, np.mean(natives))


def test_the_gradient_of_distilgpt2(portable):
    model, tokenizer = (pretrained(each, "distilbert/distilgpt2") for each in ("AutoModelForCausalLM", "AutoTokenizer"))
    passages = [TEXT.read_text()[start : start + 3000] for start in (0, 400_000, 800_000)]
    batches = [tokenizer(each, return_tensors="pt").input_ids[:, :201] for each in passages]

    def loss_of(model, tokens):
        return cross_entropy(model(tokens[:, :-1]).logits[0], tokens[0, 1:])

    assert_accurate(model.eval(), loss_of, batches, portable)


def pictures_of(paths):
    pictures = np.stack([np.array(Image.open(each).convert("RGB").resize((224, 224))) for each in paths])
    return ((torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225).contiguous()


@pytest.mark.parametrize("is_training", [False, True])
def test_the_gradient_of_resnet_50(portable, is_training):
    model = pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    views = [sorted(each.rglob("*.[pj][np]g")) for each in SCENES]
    batches = [pictures_of(each[number * len(each) // 8] for each in views) for number in range(8)]

    def loss_of(model, pictures):
        return cross_entropy(model(pictures.to(model.dtype)).logits, torch.arange(len(pictures)))

    assert_accurate(model.train(is_training), loss_of, batches, portable)
