"""The experiment's entry: load the models, sample and learn in turn, then evaluate or predict."""

from typing import Any

from torch.optim import Adam

import toolkit
from toolkit.experiments.compiling import compile_for_training
from toolkit.experiments.ppo_sentiment.cloning import Cloning
from toolkit.experiments.ppo_sentiment.evaluation import Evaluator
from toolkit.experiments.ppo_sentiment.policy import FrozenModel, Top
from toolkit.experiments.ppo_sentiment.ppo import Ppo
from toolkit.experiments.ppo_sentiment.pretrained import checksum_of, load_frozen
from toolkit.experiments.ppo_sentiment.prompts import read_prompts
from toolkit.experiments.ppo_sentiment.reward import Reward
from toolkit.experiments.ppo_sentiment.rollouts import Sampler, summarise
from toolkit.experiments.ppo_sentiment.settings import PolicySettings, PpoSettings, Settings


def main(run: toolkit.Run) -> None:
    settings = run.settings(Settings)
    prompts, held_out = read_prompts(settings.data.root, settings.data.prompt_words, settings.data.held_out)
    if run.mode == "predict" and settings.predict.prompt is not None:
        held_out = [settings.predict.prompt]

    # Neither pretrained model is registered with the run, so neither is checkpointed.
    network, tokenizer = load_frozen(run, "policy", settings.policy.model, "AutoModelForCausalLM")
    frozen = FrozenModel(network, tokenizer, settings.policy.tuned_layers, settings.policy.temperature)
    _require_the_same_trunk(run, settings.policy, checksum_of(network))
    network, tokenizer = load_frozen(run, "reward", settings.reward.model, "AutoModelForSequenceClassification")
    sampler = Sampler(frozen, Reward(network, tokenizer, settings.reward.label), settings.policy.new_tokens)
    sampler.check_room(prompts + held_out)

    algorithm = _make_algorithm(frozen, settings)
    policy = frozen.trainable_top(with_value_head=isinstance(algorithm, Ppo))
    if settings.compile:
        compile_for_training(policy)
    learner = run.learner("policy", policy, lambda _: _make_optimizer(policy, settings), clip=settings.optimizer.clip)
    run.track(algorithm=algorithm.state)
    data = run.loader(prompts, settings.batch_size, settings.micro_batch_size, collate=list)
    episodes = settings.micro_batch_size if run.debug else settings.evaluation.episodes
    evaluator = Evaluator(run, sampler, held_out, episodes, settings.micro_batch_size)

    for step in run.steps(settings.steps):
        rollouts = run.map(lambda batch: sampler.roll_out(policy, batch)[0], next(data))
        run.log(summarise(rollouts) | algorithm.learn(learner, rollouts))
        if settings.evaluation.every and step % settings.evaluation.every == 0 and step < settings.steps:
            run.log(evaluator.score(policy), prefix="val/")

    scores = evaluator.score(policy, run.output_dir / "samples.jsonl")
    if run.mode == "predict":
        run.log(reward=scores["reward"])
        return
    untuned = evaluator.score(frozen.reference, run.output_dir / "reference_samples.jsonl")
    scores |= {f"reference_{name}": value for name, value in untuned.items() if name != "kl"}
    run.log(scores, prefix="val/", reward_gain=scores["reward"] - untuned["reward"])


def _require_the_same_trunk(run: toolkit.Run, settings: PolicySettings, checksum: str) -> None:
    """Tuned blocks would also load on top of another model or at other depths, but they fit only their own place."""
    if run.keep("policy.model", lambda: checksum) != checksum:
        raise toolkit.ToolkitError(
            f"policy.model is {settings.model}, but the run starts from weights that were tuned on top of another "
            "model. Set it to that one, which is in the first row of that run's metrics.jsonl."
        )
    count = settings.tuned_layers
    if (saved := run.keep("policy.tuned_layers", lambda: count)) != count:
        raise toolkit.ToolkitError(
            f"policy.tuned_layers is {count}, but the run starts from the weights of {saved}. Set it to {saved}."
        )


def _make_algorithm(frozen: FrozenModel, settings: Settings) -> Ppo | Cloning:
    if isinstance(settings.alg, PpoSettings):
        return Ppo(frozen, settings.alg, settings.updates)
    return Cloning(frozen, settings.alg, settings.updates)


def _make_optimizer(policy: Top, settings: Settings) -> Adam:
    groups: list[dict[str, Any]] = [{"params": [*policy.blocks.parameters(), *policy.norm.parameters()]}]
    if policy.value_head is not None:
        groups.append({"params": policy.value_head.parameters(), "lr": settings.optimizer.value_lr})
    return Adam(groups, lr=settings.optimizer.lr)
