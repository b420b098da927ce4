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
        ("a.xlsx", b"PK", "must be a .txt, .tsv or .csv file"),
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


SENTENCES = ['A "fine" film, truly', "Dull; far too long", "It was good", "Not for me"]


def table(row, header="", quote=False):
    cells = ['"{}"'.format(each.replace('"', '""')) if quote else each for each in SENTENCES]
    return header + "".join(
        row.format(text=each, n=n, label=n % 2, word=["neg", "very pos"][n % 2]) + "\n" for n, each in enumerate(cells)
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", table("{label}\t{text}")),
        ("a.txt", table("{word}\t{text}")),
        ("a.tsv", table("{text} \t{label}", "sentence\tlabel\n")),
        ("a.tsv", table("{n}\t{n}\t{text}\t{label}", "PhraseId\tSentenceId\tPhrase\tSentiment\n")),
        ("a.tsv", table("{label}\t{text}", "Klasse\tSatz\n")),
        ("a.tsv", table("{text}\t{label}", quote=True)),
        ("a.tsv", table('"{n}_8"\t{label}\t"{text}"', "id\tsentiment\treview\n").replace('"fine"', '\\"fine\\"')),
        ("a.tsv", table("{text}", "text\n", quote=True)),
        ("a.csv", table("{text},{word}", "\ufeffReview,sentiment\n", quote=True).replace("\n", "\r\n")),
        ("a.csv", table("{label},{text}", quote=True).replace("far too", "far\ntoo")),
        ("a.csv", table("{label};{text}", "My reviews;\n;\nlabel;text\n", quote=True)),
        ("a.csv", table("{n},{word} title {n},{text}", ",title,text\n", quote=True)),
        ("a.txt", table("{label},{text}", "label,text\n", quote=True)),
        ("a.tsv", table("{label},{text}", quote=True)),
        ("a.txt", table("{label} {text}")),
        ("a.txt", table("__label__{label} {text}")),
        ("a.tsv", "```tsv\n" + table("{text}\t{label}", "sentence\tlabel\n") + "```\n"),
        ("a.tsv", "Here is your file:\n\n```\n" + table("{label}\t{text}") + "```\nAsk for more.\n"),
        ("a.csv", "~~~csv\n" + table("{text},{label}", "text,label\n", quote=True) + "~~~"),
        ("a.txt", "```\n" + table("{text}")),
        ("a.txt", table("| {label} | {text} |", "| label | text |\n|:--|---|\n")),
    ],
)
def test_tables_as_corpora_and_spreadsheets_write_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    train, held_out = read_prompts(tmp_path, words=9, held_out=0)
    assert sorted(train + held_out) == sorted(SENTENCES)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (table("{text}\t{label}", "sentence\tlabel\n") + "Total\t2\n", "6"),
        (table("{text}\t{label}") + "TOTAL:\t1\nAverage\t0.5\n", "5, 6"),
        (table("{text}\t{label}") + "Gesamt\t2\n", "5"),
        (table("{word}\t{text}") + "Total\t4 in all\n", "5"),
        (table("{label}\t{text}") + "Total: 4 rows\n", "5"),
        (table("{text}", "text\n") + "Total: 4\n", "6"),
        (table("{text}\t{label}", "sentence\tlabel\nWhat the guest wrote\t0 or 1\n"), "2"),
        (table("{word}\t{text}", "label\ttext\nstring\tstring\n"), "2"),
        (table("{label}\t{text}", "Klasse\tSatz\nZahl\tfreier Wortlaut\n"), "1, 2"),
        (2 * table("{text}\t{label}", "sentence\tlabel\n"), "6"),
        (2 * table("{label}\t{text}", "Klasse\tSatz\n"), "1, 6"),
    ],
)
def test_totals_and_further_headers_are_left_out_and_named(tmp_path, capsys, content, lines):
    (tmp_path / "a.tsv").write_text(content)
    train, held_out = read_prompts(tmp_path, words=9, held_out=0)
    assert sorted(train + held_out) == sorted(SENTENCES)
    assert f"left out: {lines}." in capsys.readouterr().err


@pytest.mark.parametrize("row", ["Total waste\t0", "Wow\t1", "Average\t0", "Not rated\tNA", "It was so-so\t7"])
def test_a_sentence_that_resembles_them_is_kept(tmp_path, row):
    (tmp_path / "a.tsv").write_text(f"{row}\n" + table("{text}\t{label}") + row)
    train, held_out = read_prompts(tmp_path, words=9, held_out=0)
    assert sorted(train + held_out) == sorted([*SENTENCES, row.partition("\t")[0]])


def test_quotes_in_plain_text_are_punctuation(tmp_path):
    (tmp_path / "a.txt").write_text('"Go home."\nGood, text\n3 stars from me\n')
    train, held_out = read_prompts(tmp_path, words=9, held_out=0)
    assert sorted(train + held_out) == ['"Go home."', "3 stars from me", "Good, text"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "1,A title,The text\n0,Other title,More text\n", "columns 2 and 3 hold sentences"),
        ("a.tsv", "label\n1\n0\n", "holds numbers"),
        ("a.tsv", "1\t2\n3\t4\n", "no column holds sentences"),
        ("a.csv", "text,label\nFine,1\nGood, but long,1\n", "line 3, has 3 fields"),
        ("a.csv", 'text,label\n"Fine,1\n', "is not a row of a table"),
        ("a.tsv", "label\ttext\n1\tIt was good\n0\n", "line 3, has no column 2"),
        ("a.txt", "(3 (2 It) (3 works))\n(1 (2 It) (1 fails))\n", "holds parse trees"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(ToolkitError, match=words):
        read_prompts(tmp_path, words=3, held_out=0.2)
