"""Fine-tune a Hugging Face model that only a function builds, and sample from it."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM


def build(name):
    if name != "llama":
        return AutoModelForCausalLM.from_pretrained(name).train()
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=500, **sizes))
    model.gradient_checkpointing_enable()
    return model


def main(run):
    learner = run.learner("model", lambda: build(run.config.model), lambda p: torch.optim.AdamW(p, 1e-4), clip=1.0)
    tokens = torch.randint(3, 500, (16, 12))
    data = run.loader(tokens, 4, 1)
    for _ in run.steps(3):
        run.log(learner.update(lambda model, x: model(x, labels=x).loss, next(data)))
    model = learner.model.eval()

    def sample(length):
        return model.generate(tokens[:1, :3], max_new_tokens=length, do_sample=True, pad_token_id=0).sum().item()

    run.log(sampled=sum(run.map(sample, [1, 4, 2, 1])))
    if run.is_main:
        model.config.save_pretrained(run.output_dir)
