"""The policy against transformers' own forward pass, and the algorithms against their definitions."""

import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.experiments.ppo_sentiment import pretrained
from toolkit.experiments.ppo_sentiment.cloning import best_of
from toolkit.experiments.ppo_sentiment.policy import FrozenModel
from toolkit.experiments.ppo_sentiment.ppo import Experience, Ppo, estimate_advantages, experience_of, ppo_loss
from toolkit.experiments.ppo_sentiment.reward import Reward
from toolkit.experiments.ppo_sentiment.rollouts import Rollouts, Sampler, draw, replay
from toolkit.experiments.ppo_sentiment.settings import KlSettings, PpoSettings, UpdateSettings
from toolkit.experiments.ppo_sentiment.updates import update_batches

PROMPTS = ["The", "An unquestionably odd film was"]
TEMPERATURE = 0.7


def download(role, auto_class):
    name, _, revision = compose("ppo_sentiment").config[role]["model"].partition("@")
    try:
        return auto_class.from_pretrained(name, revision=revision), AutoTokenizer.from_pretrained(
            name, revision=revision
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def gpt2():
    """The default policy, and completions of ragged prompts by top layers that differ from the reference's."""
    network, tokenizer = download("policy", AutoModelForCausalLM)
    frozen = FrozenModel(network.requires_grad_(False), tokenizer, tuned_layers=1, temperature=TEMPERATURE)
    top = frozen.trainable_top(with_value_head=True)
    torch.manual_seed(0)
    with torch.no_grad():
        top.norm.bias += 0.1 * torch.randn(768)
        top.value_head.weight.normal_(std=0.02)
        rollouts, texts = Sampler(frozen, lambda texts: torch.ones(len(texts)), new_tokens=4).roll_out(top, PROMPTS)
    return SimpleNamespace(network=network, tokenizer=tokenizer, frozen=frozen, top=top, rollouts=rollouts, texts=texts)


def random_rollouts(episodes, length=5):
    log_probs, reference, values = torch.randn(3, episodes, length, dtype=torch.float64)
    unused = torch.zeros(episodes, length)
    return Rollouts(unused, unused, unused, log_probs, reference, values, torch.rand(episodes, dtype=torch.float64))


def test_the_reference_is_the_pretrained_model_without_its_blank_tokens(gpt2):
    texts = gpt2.tokenizer.batch_decode([[token] for token in range(len(gpt2.tokenizer))])
    blank = torch.tensor([text.isspace() or "\n" in text or text == gpt2.tokenizer.eos_token for text in texts])
    for row, prompt in enumerate(PROMPTS):
        actions = gpt2.rollouts.actions[row]
        tokens = gpt2.tokenizer(prompt)["input_ids"] + actions.tolist()
        logits = gpt2.network(torch.tensor([tokens])).logits[0, -5:-1] / TEMPERATURE
        expected = logits.masked_fill(blank, -torch.inf).log_softmax(1)[range(4), actions]
        torch.testing.assert_close(gpt2.rollouts.reference_log_probs[row], expected, atol=1e-3, rtol=0)
        assert gpt2.texts[row] == gpt2.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def test_sampling_with_a_cache_agrees_with_one_pass_over_the_episode(gpt2):
    log_probs, values = replay(gpt2.frozen, gpt2.top, gpt2.rollouts)
    torch.testing.assert_close(log_probs, gpt2.rollouts.log_probs, atol=1e-3, rtol=0)
    torch.testing.assert_close(values, gpt2.rollouts.values, atol=1e-4, rtol=0)
    assert (log_probs - gpt2.rollouts.reference_log_probs).abs().max() > 0.05


@pytest.mark.parametrize(
    ("ratio", "advantage", "gain", "learns"), [(1.5, 1, 1.2, False), (1.5, -1, -1.5, True), (0.5, -1, -0.8, False)]
)
def test_the_clip_removes_only_the_gradient_that_leads_further_away(gpt2, ratio, advantage, gain, learns):
    rollouts = gpt2.rollouts._replace(log_probs=gpt2.rollouts.log_probs - torch.tensor(ratio).log())
    batch = Experience(rollouts, torch.full((2, 4), float(advantage)), rollouts.values + 2)
    metrics = ppo_loss(gpt2.top, batch, frozen=gpt2.frozen, clip=0.2, value_weight=0.5)
    assert metrics["loss"].item() == pytest.approx(0.5 * 2**2 - gain, abs=1e-3)
    assert torch.autograd.grad(metrics["loss"], gpt2.top.norm.bias)[0].any() == learns


def test_the_reward_is_the_probability_of_the_chosen_label():
    network, tokenizer = download("reward", AutoModelForSequenceClassification)
    texts = ["Wonderful.", "The soup was cold and the waiter was rude."]
    positive, negative = (Reward(network, tokenizer, label)(texts) for label in ("POSITIVE", "negative"))
    assert positive.tolist() == pytest.approx([1, 0], abs=0.01)
    assert negative.tolist() == pytest.approx([0, 1], abs=0.01)


def test_tokens_are_drawn_with_their_probabilities():
    torch.manual_seed(0)
    probabilities = torch.zeros(600)
    probabilities[[0, 255, 256, 599]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    shares = draw(probabilities.expand(5000, -1)).flatten().bincount(minlength=600) / 5000
    torch.testing.assert_close(shares, probabilities, atol=0.025, rtol=0)
    assert shares.count_nonzero() == 4


def test_advantages_are_the_weighted_mean_of_the_n_step_ones():
    rollouts, decay = random_rollouts(1), 0.9
    rewards = (-0.3 * (rollouts.log_probs - rollouts.reference_log_probs))[0].tolist()
    rewards[-1] += rollouts.scores.item()
    values = [*rollouts.values[0].tolist(), 0]
    expected = [
        sum(
            (1 if end == 5 else 1 - decay) * decay ** (end - start - 1) * (sum(rewards[start:end]) + values[end])
            for end in range(start + 1, 6)
        )
        - values[start]
        for start in range(5)
    ]
    assert estimate_advantages(rollouts, 0.3, decay)[0].tolist() == pytest.approx(expected)


def test_advantages_are_whitened_over_the_whole_batch():
    whole = random_rollouts(6)
    parts = experience_of([whole.rows(slice(0, 1)), whole.rows(slice(1, 6))], 0, gae_lambda=1)
    raw = whole.scores[:, None] - whole.values
    torch.testing.assert_close(torch.cat([each.advantages for each in parts]), (raw - raw.mean()) / raw.std(False))
    torch.testing.assert_close(torch.cat([each.returns for each in parts]), whole.scores[:, None].expand(-1, 5))


@pytest.mark.parametrize(("kl", "factor"), [(0, 0.9), (4.4, 1.05), (40, 1.1)])
def test_the_penalty_steers_to_its_target_and_a_large_move_ends_the_step(kl, factor):
    class ScriptedLearner:
        updates = 0

        def update(self, loss, batch):
            self.updates += 1
            return {"update_kl": 0.04 * self.updates}

    settings = PpoSettings("ppo", 0.2, 0.95, 0.5, stop_kl=0.1, kl=KlSettings(coefficient=2, target=4, gain=0.5))
    ppo, rollouts = Ppo(None, settings, UpdateSettings(passes=4, per_pass=2, micro_batch_size=1)), random_rollouts(4)
    metrics = ppo.learn(ScriptedLearner(), [rollouts._replace(log_probs=rollouts.reference_log_probs + kl / 5)])
    assert (metrics["updates"], metrics["kl_coefficient"]) == (3, 2)
    assert ppo.state["kl_coefficient"] == pytest.approx(2 * factor)


@pytest.mark.parametrize(("per_pass", "sizes"), [(2, [3, 2]), (9, [1] * 5)])
def test_each_pass_uses_each_micro_batch_once(per_pass, sizes):
    batches = list(update_batches("abcde", UpdateSettings(passes=2, per_pass=per_pass, micro_batch_size=1)))
    assert list(map(len, batches)) == sizes * 2
    dealt = [piece for batch in batches for piece in batch]
    assert sorted(dealt[:5]) == sorted(dealt[5:]) == list("abcde")


@pytest.mark.parametrize(("share", "kept"), [(0.5, [[], [7, 9], [8]]), (0, [[], [9], []])])
def test_cloning_keeps_the_best_of_the_whole_batch(share, kept):
    batches = [random_rollouts(2)._replace(scores=torch.tensor(scores)) for scores in ([1, 2], [7, 9], [8, 3])]
    assert [each.scores.tolist() for each in best_of(batches, share)] == kept


def test_a_run_keeps_its_revision_when_the_branch_moves(tmp_path, monkeypatch):
    run = SimpleNamespace(dir=tmp_path, is_main=True, mode="train", keep=lambda _, make: make())
    for head in ("first", "second"):
        monkeypatch.setattr(pretrained, "hf_hub_download", lambda *_, head=head, **__: f"snapshots/{head}/config.json")
        assert pretrained._commit_of(run, "some/model") == "first"
    assert json.loads((tmp_path / "models.json").read_text()) == {"some/model": "first"}
    run.keep = lambda *_: "the parent's"
    assert pretrained._commit_of(run, "some/model") == "the parent's"
    assert json.loads((tmp_path / "models.json").read_text()) == {"some/model": "the parent's"}


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ToolkitError, match=r"needs the package transformers\. Install toolkit's text extra"):
        runpy.run_path(pretrained.__file__)
