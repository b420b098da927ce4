"""Tiny language models in the forms that fine-tuning gives them. The config says which form each learner has."""

import peft
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers import LlamaConfig, LlamaForCausalLM

from toolkit import ToolkitError

TOKENS = torch.arange(8)[None]


def llama(tied=False):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied))


def lora(model=None, **options):
    return peft.get_peft_model(model or llama(), peft.LoraConfig(r=2, target_modules=["v_proj"], **options))


def with_head(change):
    change((model := llama()).lm_head)
    return model


FORMS = {
    "plain": llama,
    "tied": lambda: llama(tied=True),
    "lora": lora,
    "saved": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "head_alone": lambda: lora(modules_to_save=["lm_head"]).requires_grad_(False),
    "vera": lambda: peft.get_peft_model(llama(), peft.VeraConfig(r=2, target_modules=["v_proj"])),
    "ia3": lambda: peft.get_peft_model(llama(), peft.IA3Config()),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "olora": lambda: lora(init_lora_weights="olora"),
    "dora": lambda: lora(use_dora=True),
    "tokens": lambda: lora(trainable_token_indices=[1]),
    "prompt": lambda: peft.get_peft_model(
        llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prompt_tuning_init="SAMPLE_VOCAB")
    ),
    "normed": lambda: with_head(parametrizations.spectral_norm),
    "pruned": lambda: with_head(lambda head: prune.identity(head, "weight")),
}


def loss(model, tokens=TOKENS):
    return model(input_ids=tokens, labels=tokens).loss


def train(run, models):
    learners = [
        run.learner(name, each, lambda weights: torch.optim.Adam(weights, 0.1)) for name, each in models.items()
    ]
    first = {each.name: loss(each.model).item() for each in learners}
    for _ in run.steps(2):
        for learner in learners:
            learner.update(loss, [TOKENS])
    return {"first": first, "last": {each.name: loss(each.model).item() for each in learners}}


def build(form):
    model = FORMS[form]()
    if form == "head_alone":
        model.base_model.model.lm_head.modules_to_save.requires_grad_(True)
    return model


def parent(run):
    return train(run, {name: build(form) for name, (form, _) in run.config.pairs.items()})


def child(run):
    """It goes on after a refusal, so that one run can try all the forms."""
    found = {}
    for name, (_, form) in run.config.pairs.items():
        try:
            found[name] = loss(run.learner(name, build(form), torch.optim.SGD).model).item()
        except ToolkitError as refusal:
            found[name] = str(refusal)
    return found


def load_first(run):
    run.track(pissa=(model := llama()))
    return train(run, {"adapted": lora(model, init_lora_weights="pissa")})


def sharing(run):
    first, second = llama(), llama()
    second.lm_head = first.lm_head
    run.track(lora=first, saved=nn.Sequential(second))
