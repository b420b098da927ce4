"""Load frozen models through transformers, at revisions that stay the same for the life of a run."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import toolkit

try:
    import transformers
    from huggingface_hub import hf_hub_download
except ModuleNotFoundError as missing:
    raise toolkit.ToolkitError(
        f"ppo_sentiment needs the package {missing.name}. Install toolkit's text extra: pip install 'toolkit[text]'."
    ) from None

REVISIONS = "models.json"
_SAMPLED_WEIGHTS = 1024


def load_frozen(run: toolkit.Run, role: str, model: str, auto_class: str) -> tuple[Any, Any]:
    """The network and tokenizer of `model`, which is a folder, a hub name or NAME@REVISION."""
    messages: Any = transformers.logging
    messages.disable_progress_bar()
    messages.set_verbosity_error()
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises for an unknown user)
    with _explained(role, model):
        name, revision = (str(folder), None) if folder.is_dir() else (model.partition("@")[0], _commit_of(run, model))
    with run.main_first(), _explained(role, model):
        # The hub's kernels are native code that no run could pin.
        network, report = getattr(transformers, auto_class).from_pretrained(
            name, revision=revision, dtype=torch.get_default_dtype(), output_loading_info=True, use_kernels=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    if report["missing_keys"]:  # transformers would fill them in at random
        raise toolkit.ToolkitError(
            f"{role}.model={model} has no weights for {min(report['missing_keys'])}. "
            f"Choose a model that was trained for {auto_class}."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # and it would make up an empty tokenizer
        raise toolkit.ToolkitError(f"{role}.model={model} has no tokenizer. Save it there with save_pretrained.")
    run.log({f"{role}_model": f"{name}@{revision}" if revision else model})
    return network.to(run.device).eval().requires_grad_(False), tokenizer


def checksum_of(network: torch.nn.Module) -> str:
    """Of the start of each tensor. It tells models apart, whatever their name, folder and the run's precision."""
    starts = [weights.flatten()[:_SAMPLED_WEIGHTS] for _, weights in sorted(network.named_parameters())]
    return hashlib.sha256(torch.cat(starts).float().numpy(force=True).tobytes()).hexdigest()


def _commit_of(run: toolkit.Run, model: str) -> str:
    """The hub's branch may move, so only the first start asks. A run that inherits the weights gets the same commit."""
    path = run.dir / REVISIONS
    commits: dict[str, str] = json.loads(path.read_bytes()) if path.exists() else {}
    commit = run.keep(f"commit of {model}", lambda: commits.get(model) or _ask_the_hub(model))
    if run.is_main and run.mode == "train" and commits.get(model) != commit:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(commits | {model: commit}, indent=2))
        partial.replace(path)
    return commit


def _ask_the_hub(model: str) -> str:
    name, _, revision = model.partition("@")
    # The hub's cache keeps each file in a folder that is named after its commit.
    return Path(hf_hub_download(name, "config.json", revision=revision or None)).parent.name


@contextmanager
def _explained(role: str, model: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise toolkit.ToolkitError(
            f"{role}.model={model} cannot be loaded: {cause}. Give a hub name or a folder from save_pretrained."
        ) from None
