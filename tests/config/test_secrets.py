"""What counts as a secret, and that none is left in a config, a command line, a text or a copied file."""

import json
import os
import random
import string
import time
import tomllib
from urllib.parse import quote, quote_plus

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.config.keys import differences
from toolkit.config.secrets.files import secrets_in_file
from toolkit.config.secrets.hiding import Secrets, reveal
from toolkit.config.secrets.rules import spans_within

AWKWARD = ["pässwörd-Zq7", "back\\slash-Zq7", 'quo"te-Zq7', 'it\'s "ä\\" &/+Zq7', "日本語の-Zq7"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """As a rank's, once the launcher has given it the secrets."""

    def export(values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)

    export({"SERVICE_TOKEN": "from-the-environment", "LABEL_KEY": "category", "FIELD_NAME_KEY": "sentence1"})
    export({"STOP_TOKEN": "end-of-turn", "POSTGRES_PASSWORD": "postgres"})
    return export


@pytest.mark.parametrize(
    "config",
    [
        {"hub": {"token": "hf_abcdeZq7"}},
        {"apiKey": "k-Zq7"},
        {"password": "Zq7"},
        {"openai_key": "sk-Zq7abcdef"},
        {"stripe_key": "a1B2c3D4e5Zq7"},
        {"anything": "sk-proj-abcdefghijklmnopZq7"},
        {"api_keys": ["first-Zq7", "second-Zq7"]},
        {"api_keys": {"a": "first-Zq7", "b": "second-Zq7"}},
        {"db": {"pwd": "Zq7"}, "smtp": {"pass": "a Zq7"}, "db_pass": "Zq7!"},
        {"pass": "hunter2Zq7", "head": "hf_kTbWqzLmXcVaPoRuYhNdGsEfJiKwBtQZq7"},
        {"secrets": {"openai": "Zq7"}},
        {"credentials": {"key": "Zq7"}, "wandb": {"key": "abcdefZq7"}},
        {"hosts": [{"url": "https://me:p@ssZq7@host/x?sig=a1b2c3d4e5Zq7&page=2"}]},
        {"url": "https://host/x?token=Zq7&x=1"},
        {"url": "https://host/x?a=1&api_key=Zq7"},
        {"url": "https://ghp_abcZq7@github.com/me/x.git"},
        {"dsn": "host=db password='a Zq7' port=1"},
        {"headers": ["Authorization: Bearer abcdZq7", "X-Api-Key: Zq7"]},
        {"auth": ["me", "Zq7"], "proxy": {"basic_auth": ["me", "word Zq7"]}},
        {"s3_key": "wJa1rXUtnFEMI/K7MDENG/bPxRfiCYZq7", "gcs": {"key": "a1B2c3D4e5F6g7Zq7"}},
        {"arguments": ["--api-key", "Zq7"]},
        {"env": [{"name": "API_KEY", "value": "Zq7"}]},
        {"password": 'quo"te-Zq7', "body": json.dumps({"p": 'quo"te-Zq7'})},
        {"password_prod": "Zq7", "dbpassword": "a Zq7", "api_key_2": "b-Zq7", "apiKey3": "c-Zq7", "dbpass": "d-Zq7"},
        {"hf_token_write": "write-Zq7", "github_pat": "my-own-Zq7", "db_pass_staging": "Zq7!"},
        {"password": {"prod": "Zq7"}, "token_2": "a1B2c3D4e5F6Zq7", "client_secret_old": "s3-Zq7"},
        {"auth": "bob:Zq7", "proxy_auth": "bob@lab.org:a/Zq7"},
        {"fetch": "curl -sS -u bob:Zq7 https://host", "post": "curl https://host \\\n --user 'bob:2-Zq7'"},
        {"fetch": ["curl", "-u", "bob:Zq7", "https://host"]},
        {"url": "postgres://me:a/b+Zq7@host:5432/db", "mirrors": "http://a:80/x,http://me:/Zq7@b"},
        {"password": "word-Zq7", "login": "DOMAIN\\word-Zq7"},
    ],
)
def test_a_stored_config_has_no_secret_and_resolves_to_the_original(environment, config):
    config = config | {"header": "Bearer from-the-environment"}
    secrets = Secrets.find(config)
    stored = secrets.hide_in_config(config)
    assert "Zq7" not in json.dumps(stored)
    assert stored["header"] == "Bearer ${oc.env:SERVICE_TOKEN}"
    environment(secrets.values)
    assert OmegaConf.to_container(OmegaConf.create(stored), resolve=True) == config


SETTINGS = {
    "label_key": "category",
    "columns": ["sentence1", "postgres", "end-of-turn"],
    "instance_token": "sks_person",
    "pad_token": "endoftext",
    "eos": {"token": "<|endoftext|>"},
    "special_tokens": ["reserved_special_token_250"],
    "max_tokens": "unlimited",
    "s3_key": ["datasets/3f9a8b7c6d5e4f30", "3f9a8b7c6d5e4f30.tar", "imagenet"],
    "auth": ["basic", "digest", "ntlm"],
    "sort_key": "x1",
    "cache_key": "3f9a8b7c6d5e4f30",
    "scene": {"key": "3f9a8b7c6d5e4f31"},
    "backbone_key": "resnet50_imagenet1k_v2",
    "sintel": {"pass": "clean", "render_pass": "beauty", "cls_pw": "1.0"},
    "heads": ["hf_AutoModelForCausalLMWithValueHead", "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"],
    "arch_key": "convnextv2Base384",
    "pass": ["train", "test"],
    "pwd": "/home/me",
    "credentials": {"profile": "default", "path": "keys.json"},
    "urls": ["ssh://git@github.com/me/x", "https://host:8080/x?key=category&page=2"],
    "model": "sk-learn-forest",
    "tokenizer": {"name": "gpt2", "eos_token": "</s>", "author": "Ada", "key_dim": "64", "pat": "[a-z]+"},
    "token_pooling": "mean-of-last-4",
    "token_2": "bert-base-uncased",
    "pass_filter": "low-pass",
    "secret_encoder": "resnet-50",
    "secret": {"loss": "l2-norm"},
    "password_length": "8-12",
    "password_file": "pw.txt",
    "hf_token_env": "MY_HF_TOKEN_2",
    "api_key_header": "X-Api-Key",
    "login": "https://host/in",
    "commands": ["docker run -u 1000:1000 image", "python -u a.py:main", "curl -u $USER:$PASSWORD https://host"],
    "images": ["https://host:5000/image@sha256", "http://[::1]:80/a@b", "hf://datasets/me/set@main"],
    "prompt": "Authorization: granted by the king. The Bearer of the ring knows the password: it is a word.",
}


def test_what_only_sounds_secret_is_kept():
    assert Secrets.find(SETTINGS).hide_in_config(SETTINGS) == SETTINGS
    assert Secrets.find({}).hide("category sentence1 end-of-turn") == "category sentence1 end-of-turn"


def test_words_are_a_password_where_one_is_expected():
    for config in ({"pass": "swordfish"}, {"db_pass": "swordfish"}, {"url": "https://h/?pass=swordfish"}):
        assert "swordfish" not in json.dumps(Secrets.find(config).hide_in_config(config))
    assert "hunter2xyz" in Secrets.find({"pass": "hunter2xyz"}).values.values()


def test_random_tokens_are_not_taken_for_words():
    draw = random.Random(0)
    tokens = ["hf_" + "".join(draw.choices(string.ascii_letters, k=34)) for _ in range(5000)]
    assert [token for token in tokens if not spans_within(token)] == []


def test_a_word_follows_a_variable_only_if_it_is_a_password_taken_from_there(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "entry: a.b\nlabel: ${oc.env:LABEL_KEY}\nuser: postgres\nlogin: me/${oc.env:POSTGRES_PASSWORD}\n"
    )
    config = compose(str(tmp_path / "a.yaml")).config
    assert [config[key] for key in ("label", "user", "login")] == [
        "category",
        "postgres",
        "me/${oc.env:POSTGRES_PASSWORD}",
    ]


def test_a_value_that_only_one_side_hides_is_no_change():
    released = {"label": "${oc.env:LABEL_KEY}", "openai_key": "sk-abcdefgh", "urls": ["https://h/?token=abc123"]}
    today = released | {"label": "category"}
    today = Secrets.find(today).hide_in_config(today)
    assert differences(released, today) == {}
    assert set(differences(released, today | {"label": "sentiment", "urls": ["https://i/?token=${oc.env:A}"]})) == {
        "label",
        "urls",
    }


@pytest.mark.parametrize(
    "words",
    [
        ["--openai-key", "sk-abcdeZq7"],
        ["--openai_key=sk-abcdeZq7"],
        ["--pwd", "Zq7", "--pwd", "other-Zq7"],
        ["+secrets.openai=Zq7=="],
        ["--password", "two Zq7 words"],
        ["--data", "https://host/x?token=abcdZq7"],
        ["curl", "-u", "bob:Zq7", "--url", "pg://me:/Zq7@db"],
        ["-H", "Authorization: Bearer abcdZq7"],
        ["-c", "python t.py --api-key 'hush Zq7' && HF_TOKEN=hf_abcdZq7 python u.py"],
    ],
)
def test_a_command_line_loses_its_secrets_alone(environment, words):
    kept = ["--label-key", "category", "--pass", "2", "--pad-token", "endoftext", "--api-key", "--fast"]
    secrets = Secrets.find_in_command(["python", *words, *kept])
    hidden = [secrets.hide_in_argument(word) for word in [*words, *kept]]
    assert "Zq7" not in " ".join(hidden)
    assert hidden[len(words) :] == kept
    environment(secrets.values)
    assert [reveal(word.encode()).decode() for word in hidden] == [*words, *kept]


def test_an_override_with_hydras_escapes_is_hidden(tmp_path):
    (tmp_path / "a.yaml").write_text("entry: a.b\npassword: null\n")
    for override in ("password='Zq7'", r"password='a\\b\'Zq7'", r"password=a\,b\ Zq7"):
        assert "Zq7" not in compose(str(tmp_path / "a.yaml"), [override]).secrets.hide_in_argument(override)


@pytest.mark.parametrize("password", AWKWARD)
def test_a_password_is_hidden_however_it_is_printed(environment, password):
    environment({"DB_PASSWORD": password})
    printed = [password, repr(password), ascii(password), repr(password.encode()), quote(password)]
    printed += [quote_plus(password), repr(f"'{password}"), repr(f"'\"{password}"), yaml.safe_dump([password])]
    printed += [json.dumps(password, ensure_ascii=False)]
    for text in [*printed, *map(json.dumps, printed)]:
        hidden = Secrets.named_by({}).hide(text)
        assert "Zq7" not in hidden
        assert reveal(hidden.encode()).decode() == text


def test_the_parts_of_a_secret_are_hidden_too(environment):
    environment({"DATABASE_URL": "pg://me:p%40ss-Zq7@db", "PRIVATE_KEY": "first-Zq7\nsecond-Zq7\n"})
    assert "Zq7" not in Secrets.find({"Authorization": "Bearer abcZq7"}).hide("p@ss-Zq7 second-Zq7 abcZq7")


def test_a_password_of_digits_leaves_other_numbers_alone():
    secrets = Secrets.find({"password": 123456})
    assert secrets.hide_in_config({"password": 123456}) == {"password": "${oc.env:TOOLKIT_SECRET_PASSWORD}"}
    hidden = secrets.hide_in_values({"pin": [123456], "loss": 0.123456, "text": "91234567"})
    assert hidden == {"pin": ["<secret:TOOLKIT_SECRET_PASSWORD>"], "loss": 0.123456, "text": "91234567"}


def test_reveal_undoes_hide_for_any_text(environment):
    environment({f"A{number}_PASSWORD": password for number, password in enumerate(AWKWARD)})
    secrets = Secrets.named_by({})
    pieces = [*AWKWARD, *map(json.dumps, AWKWARD), "<secret:", "<secret", ":", ">", "A0_PASSWORD", "<secret:UNSET>"]

    @given(st.lists(st.sampled_from(pieces) | st.text(max_size=3)).map("".join))
    def check(text):
        assert reveal(secrets.hide(text).encode()).decode() == text

    check()
    with pytest.raises(ToolkitError, match="UNSET, which is not set"):
        reveal(b"<secret:UNSET>")


YAML = """\
headers:
  Authorization: Bearer Zq7
password: several Zq7 words Zq7  # a comment
private_key: |
  first Zq7
  second Zq7
passphrase: >-
  folded Zq7
  Zq7
db: {pwd: $Zq7, user: kept, pass: 'it''s Zq7'}
anchored: &a Zq7
secret: *a
api_keys:
  - "é\\tZq7"
  - plain Zq7
    goes on Zq7
api_key: ${oc.env:KEY,Zq7}
environment: [DB_PASSWORD=Zq7, "https://me:Zq7@db"]
# hf_token: hf_abcdZq7
pin_password: 987654321
kept: {label_key: category, pad_token: endoftext, api_key: "${oc.env:KEY}", password: null}
"""
TOML = """\
password = \"\"\"
several "Zq7"
Zq7\"\"\"
pin_password = 987654321  # it's kept
api_keys = ['$Zq7', "a \\"Zq7\\""]
[secrets]
openai = '''Zq7'''
[kept]
label_key = "category"
"""


@pytest.mark.parametrize(
    ("text", "parse"),
    [
        (YAML, yaml.safe_load),
        ("\ufeff" + YAML.replace("\n", "\r\n"), yaml.safe_load),
        (json.dumps(yaml.safe_load(YAML), indent="\t"), None),
        (TOML, None),
        (TOML.replace("987654321", "'987654321'"), tomllib.loads),
        ("[db]\npassword = several Zq7 words\nlabel_key = category\n", None),
        ("{% if x %}\npassword: $Zq7 Zq7\nsecrets:\n  a: |\n    Zq7\nlabel_key: category\n", None),
        ('// JSON with a comment\n{\n"api_keys": [\n"Zq7"],\n"label_key": "category"}', None),
        (YAML.replace("\n", "\r"), None),
    ],
    ids=[
        "yaml",
        "yaml from Windows",
        "json",
        "toml with a number",
        "toml",
        "ini",
        "a template",
        "json with a comment",
        "bare CR",
    ],
)
def test_a_config_file_loses_secrets_that_the_run_does_not_use(text, parse):
    hidden = Secrets.find({}).hide_in_file(text.encode(), secrets_in_file).decode()
    assert "Zq7" not in hidden
    assert "9876" not in hidden
    assert "category" in hidden
    if parse:
        assert parse(hidden).keys() == parse(text).keys()
        assert parse(hidden)["kept"] == parse(text)["kept"]


def test_files_without_secrets_are_copied_as_they_are():
    secrets = Secrets({})
    bomb = "key0: &a0 [x]\n" + "".join(f"key{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    began = time.process_time()
    for text in (yaml.safe_dump(SETTINGS), json.dumps(SETTINGS), bomb, "key: " + "[" * 2000, "<secret:A> key \udcff"):
        assert secrets.hide_in_file(os.fsencode(text), secrets_in_file) == os.fsencode(text)
    assert time.process_time() - began < 20
