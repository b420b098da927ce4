"""Hugging Face's GPT-2, Llama, ViT and ResNet at small sizes, with their own initialisers and losses."""

import torch
import transformers as hf

TEXT = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def on_text(model, batch):
    return model(batch[0], labels=batch[0]).loss


def on_pictures(model, batch):
    return model(batch[1], labels=batch[0][:, 0] % 2).loss


def main(run):
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    models = {
        "gpt2": (hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=16, **TEXT)), on_text),
        "llama": (hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **LAYERS, **TEXT)), on_text),
        "vit": (hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **LAYERS)), on_pictures),
        "resnet": (hf.ResNetForImageClassification(resnet), on_pictures),
    }
    learners = {name: run.learner(name, model, torch.optim.AdamW, clip=1.0) for name, (model, _) in models.items()}
    samples = torch.utils.data.TensorDataset(torch.randint(50, (32, 12)), torch.randn(32, 3, 16, 16))
    data = run.loader(samples, batch_size=8, micro_batch_size=4)
    for _ in run.steps(run.config.steps):
        batch = next(data)
        run.log({name: learners[name].update(loss, batch)["loss"] for name, (_, loss) in models.items()})
