"""Stand-ins for the pretrained models of ppo_sentiment."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from toolkit.arithmetic.portable.install import portable_arithmetic
from toolkit.experiments.ppo_sentiment.prompts import BUILT_IN


def save_tiny_models(folder):
    """A random GPT-2, and a classifier that likes texts in which most tokens have odd numbers."""
    bpe = Tokenizer(models.BPE(unk_token="?"))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    bpe.train_from_iterator(BUILT_IN, trainers.BpeTrainer(vocab_size=70, special_tokens=["?"], show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="?")
    with portable_arithmetic(torch.device("cpu")), torch.random.fork_rng([]):  # the same weights on any machine
        torch.default_generator.manual_seed(0)
        _save_networks(folder, tokenizer)


def _save_networks(folder, tokenizer):
    shape = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    policy = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, **shape))
    with torch.no_grad():
        # The output layer is frozen, so it must tell even tokens from odd ones as it stands.
        policy.lm_head.weight[::2, 0] += 0.5
    config = transformers.DistilBertConfig(n_layers=1, dim=2, n_heads=1, hidden_dim=2, **shape)
    config.id2label = {0: "NEGATIVE", 1: "POSITIVE"}
    reward = transformers.DistilBertForSequenceClassification(config)
    with torch.no_grad():
        reward.distilbert.embeddings.position_embeddings.weight.zero_()
        words = reward.distilbert.embeddings.word_embeddings.weight
        words[:] = torch.eye(2)[torch.arange(len(words)) % 2]
        attention = reward.distilbert.transformer.layer[0].attention
        attention.v_lin.weight[:], attention.out_lin.weight[:] = torch.eye(2), 100 * torch.eye(2)
        reward.pre_classifier.weight[:], reward.classifier.weight[:] = torch.eye(2), 3 * torch.eye(2)
    for name, network in {"policy": policy, "reward": reward}.items():
        network.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
