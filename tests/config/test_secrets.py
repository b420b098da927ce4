import json

import pytest
from omegaconf import OmegaConf

from toolkit.config.secrets import Secrets, reveal


@pytest.mark.parametrize(
    ("config", "secret"),
    [
        ({"hub": {"token": "hf_abcdefghij"}}, "hf_abcdefghij"),
        ({"apiKey": "k-123456"}, "k-123456"),
        ({"password": "abc"}, "abc"),
        ({"hosts": [{"url": "https://me:pa55word@host/x"}]}, "pa55word"),
        ({"header": "Bearer from-the-environment"}, "from-the-environment"),
    ],
)
def test_a_stored_config_has_no_secret_and_resolves_to_the_original(monkeypatch, config, secret):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    secrets = Secrets.find(config)
    stored = secrets.hide_in_config(config)
    assert secret not in json.dumps(stored)
    for name, value in secrets.values.items():
        monkeypatch.setenv(name, value)
    assert OmegaConf.to_container(OmegaConf.create(stored), resolve=True) == config


def test_what_only_sounds_secret_is_kept():
    config = {"pad_token": "endoftext", "eos": {"token": "<|endoftext|>"}, "max_tokens": "unlimited", "sort_key": "x1"}
    assert Secrets.find(config).hide_in_config(config) == config


def test_hidden_source_comes_back_whole(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    source = b"key = '0123456789abcdef'  # \xff\n"
    hidden = Secrets.find({}).hide_in_bytes(source)
    assert b"0123" not in hidden
    assert reveal(hidden) == source
