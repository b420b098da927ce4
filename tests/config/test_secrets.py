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
    config = {
        "instance_token": "sks_person",
        "pad_token": "endoftext",
        "eos": {"token": "<|endoftext|>"},
        "max_tokens": "unlimited",
        "sort_key": "x1",
    }
    assert Secrets.find(config).hide_in_config(config) == config


def test_hidden_source_comes_back_whole(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    source = b"key = '0123456789abcdef'  # \xff\n"
    hidden = Secrets.find({}).hide_in_file(source, is_config=False)
    assert b"0123" not in hidden
    assert reveal(hidden) == source


def test_a_config_file_loses_secrets_that_the_run_does_not_use():
    kept = b"pad_token: endoftext\napi_key: ${oc.env:KEY}\npassword: null\n"
    content = b'hub:\n  hf_token: hf_abcdefghij\n"apiKey": "k-123456"\ndb: pg://me:pa55word@db\npassword = 987654321\n'
    hidden = Secrets.find({}).hide_in_file(content + kept, is_config=True)
    assert not any(secret in hidden for secret in (b"hf_abc", b"k-123", b"pa55", b"9876"))
    assert hidden.endswith(kept)


def test_numbers_and_shell_lines_can_hold_secrets_too():
    assert "9876" not in json.dumps(Secrets.find({"password": 987654321}).hide_in_config({"password": 987654321}))
    line = "python t.py --api-key 'hush-hush'"
    assert "hush" not in Secrets.find_in_command(["bash", "-c", line]).hide_in_argument(line)
