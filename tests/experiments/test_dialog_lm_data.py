"""Reading dialogues, splitting them, and turning them into windows."""

import json
import runpy
import sys
import tracemalloc

import pytest

from toolkit import ToolkitError
from toolkit.experiments.dialog_lm.cafe import cafe_lines
from toolkit.experiments.dialog_lm.dialogues import corpus_files, read_dialogues
from toolkit.experiments.dialog_lm.split import Split
from toolkit.experiments.dialog_lm.tokenizer import END_OF_TURN, START, TurnTokenizer
from toolkit.experiments.dialog_lm.windows import Windows, cut_windows, write_windows

from harness import SHARED, needs_shared

GREETING = ["Ann: Hello.", "Zoë: Hi: how are you?"]


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_dialogues(corpus_files(path)))


def numbered_corpus(path, count):
    path.write_text("".join(json.dumps([f"Is it {number}?", "It is. " * 20]) + "\n" for number in range(count)))
    return [path]


@pytest.mark.parametrize(
    "record",
    [
        GREETING,
        {"id": 7, "dialog": GREETING},
        {"turns": [{"speaker": "Ann", "text": "Hello."}, {"speaker": "Zoë", "text": "Hi: how are you?"}]},
        {"messages": [{"role": "Ann", "content": "Hello."}, {"role": "Zoë", "content": " Hi: how are you?\n"}]},
        {"conversations": [{"from": "Ann", "value": "Hello."}, {"from": "Zoë", "value": "Hi: how are you?"}]},
    ],
)
def test_the_common_jsonl_layouts_read_alike(tmp_path, record):
    line = json.dumps(record, ensure_ascii=False)
    assert read(tmp_path, "a.jsonl", f"\ufeff{line}\r\n\r\n  \r\n{line}") == [GREETING, GREETING]


@pytest.mark.parametrize(
    "text",
    [
        "Ann: Hello.\nZoë: Hi: how are you?\n",
        "\ufeff\r\nAnn: Hello. \r\n\r\nZoë:\tHi: how are you?",
        "Ann:\nHello.\n\n\nZoë:\nHi: how are you?\n\n",
    ],
)
def test_labels_may_stand_before_or_above_their_text(tmp_path, text):
    assert read(tmp_path, "a.txt", text) == [GREETING]


def test_a_colon_within_a_speech_starts_no_turn(tmp_path):
    text = "First Guard:\nHear me speak:\nCome: we go.\n\nand so on\n\nAll:\n\nBo:\nYes."
    assert read(tmp_path, "a.txt", text) == [
        ["First Guard: Hear me speak:\nCome: we go.\nand so on", "All:", "Bo: Yes."]
    ]


def test_a_transcript_is_cut_at_separators_and_into_passages(tmp_path):
    turns = [f"A: {number}" for number in range(40)]
    dialogues = read(tmp_path, "a.txt", "\n".join([*turns[:3], "---", *turns[3:], "---"]))
    assert dialogues == [turns[:3], turns[3:19], turns[19:35], turns[35:]]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", '["ok"]\n\n["cut', "a.jsonl, line 3, is not JSON"),
        ("a.jsonl", '{"text": "hello"}', "a.jsonl, line 1, has no list of turns"),
        ("a.jsonl", '["ok"]\n{"turns": ["ok", {"speaker": "A"}]}', "a.jsonl, line 2, turn 2, must be a string"),
        ("a.jsonl", '["\\ud83d"]', "a.jsonl, line 1, turn 1, has half of"),
        ("a.txt", "\nOnce upon a time\n", "a.txt, line 2, has no speaker"),
        ("a.txt", "A: hi\nB: café\n".encode("cp1252"), "a.txt, line 2, is not UTF-8"),
        ("a.txt", "A: hi\n".encode("utf-16-le"), "a.txt, line 1, is not UTF-8"),
        ("a.csv", "A,hi\n", "must be a .json, .jsonl or .txt file"),
    ],
)
def test_bad_input_is_refused_with_its_place(tmp_path, name, content, words):
    with pytest.raises(ToolkitError, match=words):
        read(tmp_path, name, content)


def test_a_folder_is_read_in_order_without_its_notes(tmp_path):
    for name in ("b.txt", "a.jsonl", "README.txt", "._b.txt", "picture.png"):
        (tmp_path / name).touch()
    assert [path.name for path in corpus_files(tmp_path)] == ["a.jsonl", "b.txt"]
    with pytest.raises(ToolkitError, match="does not exist"):
        corpus_files(tmp_path / "absent")


@needs_shared
def test_each_of_shakespeares_speeches_is_one_turn():
    (path,) = corpus_files(SHARED / "data/tinyshakespeare")
    speeches = [each.split() for each in path.read_text().split("\n\n") if each.strip()]
    assert [turn.split() for dialogue in read_dialogues([path]) for turn in dialogue] == speeches


def test_copies_of_a_dialogue_fall_on_one_side(tmp_path):
    sides = list(Split(numbered_corpus(tmp_path / "a.jsonl", 500) * 2, held_out=0.2))
    train, val = ({dialogue[0] for side, dialogue in sides if side == wanted} for wanted in ("train", "val"))
    assert not train & val
    assert len(train) + len(val) == 500
    assert 70 < len(val) < 130


@pytest.mark.parametrize("held_out", [0, 0.1, 1])
def test_two_dialogues_are_enough_and_one_is_not(tmp_path, held_out):
    split = Split(numbered_corpus(tmp_path / "a.jsonl", 2), held_out)
    assert sorted(side for side, _ in split) == ["train", "val"]
    assert len(list(split.training_turns(characters=1))) == 2
    with pytest.raises(ToolkitError, match="fewer than two different dialogues"):
        Split(numbered_corpus(tmp_path / "a.jsonl", 1), held_out)


def test_the_tokenizer_sees_a_bounded_sample_of_the_training_side_only(tmp_path):
    split = Split(numbered_corpus(tmp_path / "a.jsonl", 500), held_out=0.5)
    held_out = {dialogue[0] for side, dialogue in split if side == "val"}
    assert not held_out & set(split.training_turns(characters=10**9))
    assert sum(map(len, split.training_turns(characters=10_000))) == pytest.approx(10_000, rel=0.3)


def test_the_tokenizer_repeats_and_loses_nothing():
    lines = list(cafe_lines())[:200]
    first, second = (TurnTokenizer.train(iter(order), 400) for order in (lines, lines[::-1]))
    assert (first.definition, first.size) == (second.definition, 400)
    tokens = first.encode("Zoë: 你好 🙂\nagain")
    assert first.decode([START, *tokens, *tokens]) == "Zoë: 你好 🙂\nagain\n\nZoë: 你好 🙂\nagain"
    assert first.encode("A: <|end_of_turn|> is text").count(END_OF_TURN) == 1


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ToolkitError, match=r"needs the package tokenizers\. Install toolkit's text extra"):
        runpy.run_path(sys.modules[TurnTokenizer.__module__].__file__)


def test_windows_hold_whole_turns_where_they_fit():
    turns = [[1] * 3, [2] * 3, [3] * 14, [4], [5], [6], [7]]
    windows = list(cut_windows(turns, context=6, most_turns=3))
    assert windows == [[1, 1, 1, 2, 2, 2], [3] * 6, [3] * 6, [3, 3, 4, 5], [6, 7]]


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    def peak(count):
        files = numbered_corpus(tmp_path / "a.jsonl", count)
        tracemalloc.start()
        write_windows(tmp_path, ((side, [70_000, *turns[0].encode()]) for side, turns in Split(files, 0.1)))
        train, val = Windows(tmp_path, "train"), Windows(tmp_path, "val")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        stored = [side[index] for side in (train, val) for index in range(len(side))]
        assert sorted(stored) == sorted([70_000, *f"Is it {number}?".encode()] for number in range(count))
        return most

    assert peak(4000) < peak(400) + 50_000


def turns(speaker, text, wrap=lambda said: said, **more):
    pairs = (turn.split(": ", 1) for turn in GREETING)
    return [{speaker: name, text: wrap(said), **more} for name, said in pairs]


@pytest.mark.parametrize(
    "record",
    [
        {"id": "a", "conversations": turns("from", "value")},
        {"dialogue_id": "a", "services": ["hotel"], "turns": turns("speaker", "utterance")},
        {"dialog": turns("name", "text")},
        {"messages": turns("role", "content", name="only a detail")},
        {"messages": turns("role", "content", lambda said: [{"type": "text", "text": said}, {"type": "image_url"}])},
        {"contents": turns("role", "parts", lambda said: [{"text": said}])},
        {"config": "A", "content": turns("agent", "message")},
        {"id": 1, "dialogue": "\r\n".join(GREETING), "summary": "They meet."},
        turns("role", "content", lambda said: [said]),
    ],
)
@pytest.mark.parametrize(
    "arrange",
    [
        lambda record: json.dumps([record, record], indent=2),
        lambda record: "\ufeff" + json.dumps({"version": 1, "data": [record, record]}, indent=1).replace("\n", "\r\n"),
        lambda record: json.dumps({"first": record, "second": record}),
        lambda record: f"{json.dumps(record)}\n" * 2,
    ],
    ids=["array", "wrapped", "by id", "lines"],
)
def test_json_as_corpora_write_it(tmp_path, record, arrange):
    assert read(tmp_path, "a.json", arrange(record)) == [GREETING, GREETING]


def test_a_file_may_hold_one_dialogue_or_a_turn_on_each_line(tmp_path):
    for one in (turns("role", "content"), {"messages": turns("role", "content")}):
        assert read(tmp_path, "a.json", json.dumps(one)) == [GREETING]
    rows = [json.dumps(turn) for number in range(2) for turn in turns("speaker", "text", conversation_id=number)]
    assert read(tmp_path, "a.jsonl", "\n".join(rows)) == [GREETING, GREETING]


def test_a_tool_call_is_a_turn(tmp_path):
    record = {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}]}
    assert read(tmp_path, "a.jsonl", json.dumps(record)) == [['assistant: [{"name": "add"}]']]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Ann: Hello.\nBo:Hi", [["Ann: Hello.", "Bo: Hi"]]),
        ("ann:1 or 2?\nbo:2", [["ann: 1 or 2?", "bo: 2"]]),
        ("甲\uff1a你好\n乙\uff1a 早\nBo \uff1aHi", [["甲: 你好", "乙: 早", "Bo: Hi"]]),
        ("#Person1#: Hi.\nBo (aside): No.", [["#Person1#: Hi.", "Bo (aside): No."]]),
        (
            "A: See\nHttp://a.b\nAt 10:30\nkey:value\nStd::cout",
            [["A: See\nHttp://a.b\nAt 10:30\nkey:value\nStd::cout"]],
        ),
        (
            "Hi . __eou__ Tip : no . __eou__\n\nYes ? __eou__ No . __eou__\n",
            [["Hi .", "Tip : no ."], ["Yes ?", "No ."]],
        ),
        ("a __eou__ b __eou__ __eot__ c __eou__ __eot__", [["a\nb", "c"]]),
    ],
)
def test_text_as_people_and_corpora_write_it(tmp_path, text, expected):
    assert read(tmp_path, "a.txt", text) == expected


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "Ann: Hello.\n**Bo**: Hi.", "line 2, continues the turn above it"),
        ("a.txt", "Ann: Hello.\nBo\tHi.", "line 2, continues the turn above it"),
        ("a.txt", "Ann: Hello.\nBo: Hi.\nAnn:/sigh", "line 3, continues the turn above it"),
        ("a.txt", "Ann:\nHello.\nAnn:\nHi.", "line 3, continues the turn above it"),
        ("a.jsonl", '[{"who": "Ann", "text": "Hi."}]', "If one of who names it"),
        ("a.jsonl", '[{"role": "A", "content": [{"type": "image"}]}]', "parts of the type image are left out"),
        ("a.jsonl", '{"system": "Be brief.", "messages": ["Hi."]}', "the field system is left out"),
        ("a.json", '{"systemInstruction": {"parts": ["Be brief."]}, "contents": ["Hi."]}', "systemInstruction is left"),
        ("a.jsonl", '{"utterances": ["Hi."], "speakers": ["Ann"]}', "the field speakers is left out"),
        ("a.jsonl", '{"dialog": ["Hi."], "response": "Hello."}', "the field response is left out"),
        ("a.jsonl", '[{"role": "user", "name": "Ann", "content": "Hi."}]', "its name is left out"),
        ("a.json", json.dumps([{"chat_id": each, "from": "A", "text": "Hi."} for each in (1, 2, 1)]), "Sort by id"),
    ],
)
def test_what_is_doubtful_or_left_out_is_said(tmp_path, capsys, name, content, words):
    read(tmp_path, name, content)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '[\n{"turns": []},\n]', "a.json, line [23], is not JSON"),
        ("a.json", '[{"instruction": "Add", "images": ["a.png"]}]', "a.json, entry 1, has no list of turns"),
        ("a.json", '["Hello.", "Hi."]', "a.json, entry 1, has no list of turns"),
        pytest.param("a.jsonl", "[" * 10**5, "line 1, is nested too deeply", id="deep"),
        ("a.jsonl", '[["Ann", "Hi"]]', "line 1, turn 1, must be a string"),
        ("a.txt", "a __eou__ b __eou__\n1 2 3", "a.txt, line 2, has no __eou__"),
    ],
)
def test_what_is_no_dialogue_is_refused(tmp_path, name, content, words):
    with pytest.raises(ToolkitError, match=words):
        read(tmp_path, name, content)


def test_json_beside_other_files_is_left_out_and_named(tmp_path, capsys):
    (tmp_path / "info.json").touch()
    assert [path.name for path in corpus_files(tmp_path)] == ["info.json"]
    (tmp_path / "a.jsonl").touch()
    assert [path.name for path in corpus_files(tmp_path)] == ["a.jsonl"]
    assert "info.json, are left out" in capsys.readouterr().err
