"""The experiment's prompts and configs."""

import pytest

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.config.settings import read_settings
from toolkit.experiments.ppo_sentiment.prompts import read_prompts
from toolkit.experiments.ppo_sentiment.settings import CloningSettings, PpoSettings, Settings

from harness import SHARED, needs_shared


def settings(*overrides):
    return read_settings(Settings, compose("ppo_sentiment", overrides).config)


def test_prompts_are_the_distinct_first_words_without_labels(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffThe café was shut.\t0\r\n\r\nWow\t1\r\nTHE CAFÉ was fine\r\n".encode())
    (tmp_path / "b.tsv").write_text('"Odd\x85 quote here and\x85 more words\t1', encoding="utf-8")
    (tmp_path / "readme.txt").write_text("Please cite the paper.")
    train, held_out = read_prompts(tmp_path, words=3, held_out=0)
    assert len(held_out) == 1
    assert sorted(train + held_out) == ['"Odd quote here', "The café was", "Wow"]


@needs_shared
def test_no_real_prompt_is_on_both_sides():
    train, held_out = read_prompts(SHARED / "data/sentiment_sentences", words=3, held_out=0.2)
    assert len(held_out) == round(0.2 * (len(train) + len(held_out))) > 400
    assert not set(map(str.lower, train)) & set(map(str.lower, held_out))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "Fine\nCafé\n".encode("cp1252"), "a.txt, line 2, is not UTF-8"),
        ("a.txt", b"\nSame old thing again\nsame old thing\n", "has 1 different prompts"),
        ("a.csv", b"Fine,1\nBad,0\n", "must be a .txt or .tsv file"),
    ],
)
def test_bad_input_is_refused(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ToolkitError, match=words):
        read_prompts(tmp_path / name, words=3, held_out=0.2)


@pytest.mark.parametrize("size", ["cpu", "gpu"])
def test_the_config_chooses_the_algorithm(size):
    assert isinstance(settings(f"size={size}").alg, PpoSettings)
    assert settings(f"size={size}", "alg=bc", "alg.keep=0.5").alg == CloningSettings("bc", keep=0.5)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("alg=dpo", "Choose from: bc, ppo"),
        ("alg.kl.target=0", "'alg.kl.target' is 0"),
        ("policy.model=null", "'policy.model' is null, but must be text"),
    ],
)
def test_nonsense_is_refused(override, words):
    with pytest.raises(ToolkitError, match=words):
        settings(override)
