"""toolkit report."""

import json
import os
import re
import shlex
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from reading.folders import command, copy_run, drop_checkpoints, editing, long_rows, script_run, sweep, write_rows

from toolkit.record.folder import RunFolder
from toolkit.report.curves import read_curves
from toolkit.report.entry import read_entry
from toolkit.report.labels import chosen_names, shared_name, short_labels, with_chosen_names
from toolkit.report.seeds import group_by_seed

from harness import edit_json, rows

HOSTILE = "<script>document.title='ran'</script><img src=//example.invalid/x>\"'"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


def report(*arguments):
    command("report", *arguments)
    return Page(Path("report.html").read_text())


@pytest.fixture
def runs(reference, tmp_path):
    plain = copy_run(reference, tmp_path / "it's plain", name="<script>", lr=0.25)
    odd = copy_run(reference, tmp_path / "odd", name=HOSTILE, tags=[HOSTILE], **{HOSTILE: HOSTILE})
    write_rows(odd, [{"step": step, HOSTILE: step, "note": HOSTILE} for step in (101, 102)])
    Image.new("RGB", (8, 8), "red").save(odd / "output" / "\"><b onclick='x'>.png")
    return plain, odd, script_run(reference, tmp_path / "script", {HOSTILE: "1"})


def test_the_page_has_curves_differences_provenance_and_the_command(reference, runs):
    page = report(reference, *runs)
    assert {"val/loss by step", "loss by step"} <= {svg["aria-label"] for svg in page.all("svg")}
    assert {"0.25", "0.01", f"toolkit reproduce {shlex.quote(str(runs[0]))}"} <= set(page.texts)
    assert any(re.match(r"python 3.*torch 2", text) for text in page.texts)


def test_users_text_stays_text_and_nothing_is_fetched(runs):
    page = report(*runs, "--title", HOSTILE)
    assert {"<script>", HOSTILE} <= set(page.texts)
    assert (len(page.all("script")), len(page.all("img")), page.all("b")) == (1, 1, [])
    links = [value for _, found in page.elements for name, value in found.items() if name in ("src", "href")]
    assert all(link.startswith(("#", "data:")) for link in links)


needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


def in_chromium(path):
    """The page once its script has run."""
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --enable-logging=stderr --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    arguments = [*flags.split(), f"--user-data-dir={path.with_name('profile')}", path.as_uri()]
    done = subprocess.run(["chromium", *arguments], capture_output=True, text=True, timeout=120, check=True)
    assert "CONSOLE" not in done.stderr  # where an error or a blocked request would show
    return Page(done.stdout)


@needs_chromium
def test_chromium_runs_our_script_and_no_other(runs, tmp_path):
    command("report", *runs)
    page = in_chromium(tmp_path / "report.html")
    assert page.texts.count("3 runs") == 2
    assert [button for button in page.all("button") if "hidden" not in button]


@needs_chromium
def test_the_controls_give_a_log_scale_and_smoothing(reference, tmp_path):
    run = drop_checkpoints(copy_run(reference, tmp_path / "run"))
    write_rows(run, [{"step": step, "loss": 1.01**step * (1 + step % 2 / 2)} for step in range(1, 201)])
    command("report", run)
    path = tmp_path / "report.html"
    # As a browser does that restores the controls on a reload.
    path.write_text(path.read_text().replace("<option>log", "<option selected>log").replace('value="0"', 'value="20"'))
    points = in_chromium(path).all("polyline")[0]["points"]
    heights = np.array([point.split(",")[1] for point in points.split()], float)[20:-20]
    straight = np.linspace(heights[0], heights[-1], len(heights))
    assert heights[0] - heights[-1] > 100
    assert np.allclose(heights, straight, atol=0.6)


def test_runs_of_other_code_are_no_seeds_of_one_setting(reference, tmp_path):
    runs = [copy_run(reference, tmp_path / str(seed), name="one", seed=seed) for seed in range(4)]
    for run, name in zip(runs[2:], ("project/tricky.py", "project/never_imported.py"), strict=True):
        with editing(run / "source.json") as index:
            index["files"][name] = "edited"
    entries = [read_entry(RunFolder(run), 0) for run in runs]
    assert [list(each.runs) for each in group_by_seed(entries, [{}] * 4)] == [[0, 1, 3], [2]]


def test_seeds_have_a_mean_a_spread_and_a_rank(reference, tmp_path):
    runs = sweep(reference, tmp_path, rates=(0.001, 0.01), steps=240)
    page = report(*runs, copy_run(runs[0], tmp_path / "again", name="rings"))
    ranked = [box["data-group"] for box in page.all("input") if "data-group" in box]
    assert (ranked[0], len(ranked)) == ("1", 3), "a second run of one seed is no further seed"
    values = np.array([[float(row["val/loss"]) for row in rows(run) if "val/loss" in row] for run in runs])
    bests = np.nanmin(values[3:], axis=1)
    assert {f"{bests.mean():.6g}", f"± {bests.std(ddof=1):.2g}", "lr=0.01", "lr=0.01 seed=2"} <= set(page.texts)
    slow, blown, *_ = (json.loads(g["data-readings"]) for g in page.all("g") if "group-" in g.get("class", ""))
    mean, spread = values[:3].mean(0), values[:3].std(0, ddof=1)
    assert np.allclose(np.array(slow)[:, 2:].T, [mean, mean - spread, mean + spread], rtol=1e-4)
    assert [step for _, step, *_ in blown] == [60, 120]


def test_labels_hold_only_what_tells_runs_apart():
    settings = [
        {"seed": seed, "optim.lr": lr, "warm_up": lr * 10, "data.root": f"/data/sets/pictures/{root}", "steps": 5}
        for seed, lr, root in ((0, 1 / 3, "cats"), (1, 1 / 3, "cats"), (0, 1e-5, "dogs"), (0, 1e-5, "cats"))
    ]
    assert short_labels(["a"] * 4, settings, "1234") == [
        "lr=0.333 root=...cats seed=0",
        "lr=0.333 root=...cats seed=1",
        "lr=1e-05 root=...dogs seed=0",
        "lr=1e-05 root=...cats seed=0",
    ]
    assert short_labels("aab", [{}] * 3, "123") == ["a 1", "a 2", "b"]


def test_runs_go_by_the_folder_names_that_users_chose(reference, tmp_path):
    def names(*paths):
        return chosen_names([(Path(path), "lm") for path in paths])

    assert names("runs/base", "runs/lm-20270101-120000-0a1b2c3d", "wide.tar.gz", "0a1b2c3d.zip") == [
        "base",
        "",
        "wide",
        "",
    ]
    assert names("a/x/run", "a/y/run", "a/y/other", "a/z/0") == ["x/run", "y/run", "other", "z/0"]
    assert names("adam/lm-0123456789", "sgd/lm-0123456789") == ["adam", "sgd"]
    assert names("multirun/12-00-00/0", "multirun/12-00-00/1") == ["", ""]
    assert with_chosen_names(["sgd", "sgd", "adam", ""], "1234") == ["sgd 1", "sgd 2", "adam", "4"]
    assert [shared_name(each) for each in (["w8-s9", "w8-s10"], ["a", "b"], ["a"])] == ["w8-s*", "", "a"]
    settings = {"wide-0": (0, 0.5), "wide-1": (1, 0.5), "narrow": (0, 0.25)}
    page = report(*(copy_run(reference, tmp_path / k, name="lm", seed=s, lr=lr) for k, (s, lr) in settings.items()))
    assert {"wide-*", "wide-0", "narrow", "lr=0.5 seed=1"} <= set(page.texts)


def two_experiments(reference, folder):
    """The first and the last are configs of one project's function."""
    entries = {"small": "lm.main", "scene": "nerf.main", "large": "lm.main"}
    return [copy_run(reference, folder / name, entry=entry) for name, entry in entries.items()]


def test_unrelated_experiments_are_kept_apart(reference, tmp_path):
    def runs_in_each_part(page):
        return [int(box["data-run"]) for box in page.all("input") if "data-run" in box]

    runs = two_experiments(reference, tmp_path)
    page = report(*runs)
    assert runs_in_each_part(page) == [0, 1, 0]
    assert page.texts.count("small, large") == 2
    assert "nerf.main" not in page.texts[: page.texts.index("Provenance", page.texts.index("Config differences"))]
    ids = [found["id"] for _, found in page.elements if "id" in found]
    assert len(ids) == len(set(ids))
    assert {link["href"][1:] for link in page.all("a")} <= set(ids)
    assert runs_in_each_part(report(*runs, "--together")) == [0, 1, 2]
    edit_json(runs[2] / "manifest.json", lambda manifest: manifest.update(project="/another"))
    assert runs_in_each_part(report(*runs)) == [0, 0, 0]


@needs_chromium
@pytest.mark.long
def test_each_experiment_has_its_own_controls(reference, tmp_path):
    command("report", *two_experiments(reference, tmp_path))
    path = tmp_path / "report.html"
    path.write_text(path.read_text().replace('data-run="0" data-member="" checked', 'data-run="0" data-member=""', 1))
    cards = in_chromium(path).all("article")
    assert ["unticked" in card["class"] for card in cards] == [True, False, False]


def test_a_short_run_is_charted_beside_the_same_steps_of_a_long_one(reference, tmp_path):
    runs = [drop_checkpoints(copy_run(reference, tmp_path / name)) for name in ("long", "short")]
    write_rows(runs[0], long_rows(6000))
    write_rows(runs[1], ({"step": step, "loss": 5 / step} for step in range(1, 41)))
    page = report(*runs)
    assert "The first 40 steps" in page.texts
    start = [found.get("aria-label") for _, found in page.elements].index("loss by step, up to 40")
    long, short, *_ = (json.loads(g["data-readings"]) for _, g in page.elements[start:] if "data-readings" in g)
    assert np.allclose([point[1:] for point in long], [(row["step"], row["loss"]) for row in rows(runs[0])[1:41]], 1e-4)
    assert short[-1][0] - short[0][0] > 300, "it fills the chart"
    assert not any("The first" in text for text in report(runs[1], reference).texts)


def test_a_long_run_stays_small_and_keeps_its_spike_and_its_rare_metric(reference, tmp_path):
    run = drop_checkpoints(copy_run(reference, tmp_path / "long"))
    write_rows(run, long_rows(20_000))
    curves = read_curves(run / "metrics.jsonl")
    assert curves["loss"].highs.max() == 40
    assert curves["val/loss"].steps.tolist() == list(range(1000, 20_001, 1000))
    assert np.allclose(curves["tokens"].means, 4096 * curves["tokens"].steps)
    for name, in_parts in read_curves(run / "metrics.jsonl", bytes_per_process=1000).items():
        assert np.array_equal(in_parts.steps, curves[name].steps)
        assert np.allclose(in_parts.means, curves[name].means)
    command("report", run)
    assert Path("report.html").stat().st_size < 170_000


def test_awkward_values_and_a_torn_row(reference, tmp_path):
    run = drop_checkpoints(copy_run(reference, tmp_path / "odd"))
    columns = {
        "blown": [1.0, 2.0, "nan", "inf"],
        "never": ["nan"] * 4,
        "zero": [0] * 4,
        "flat": [0.1] * 4,
        "huge": [1.7e308, -1.7e308, 10**400, 0],
        "tiny": [5e-324, 1e-320, 5e-324, 5e-324],
        "close": [1.0, 1 + 2e-16, 1.0, 1.0],
        "mixed": [1, "text", None, True],
    }
    write_rows(run, [{"step": i + 1} | {name: values[i] for name, values in columns.items()} for i in range(4)])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "blown"')
    page = report(run)
    assert any("NaN or infinite at 2 of its steps, first at 3" in text for text in page.texts)
    assert len([svg for svg in page.all("svg") if svg["aria-label"].split()[0] in columns]) == len(columns) - 1
    assert all(re.fullmatch(r"[\d., ]+", line["points"]) for line in page.all("polyline"))


def test_pictures_are_few_small_and_from_every_folder(reference, tmp_path):
    run = copy_run(reference, tmp_path / "painter")
    (run / "output" / "frames").mkdir()
    for number in range(30):
        Image.new("RGB", (4, 4)).save(run / "output" / "frames" / f"{number:02}.png")
    Image.effect_noise((1500, 1500), 20).save(run / "output" / "large.png", compress_level=0)
    (run / "output" / "torn.png").write_bytes((run / "output" / "large.png").read_bytes()[:500])
    Image.new("RGB", (4, 4)).save(tmp_path / "private.png")
    (run / "output" / "link.png").symlink_to(tmp_path / "private.png")
    page = report(run, "--pictures", 3)
    assert [image["alt"] for image in page.all("img")] == ["frames/28.png", "frames/29.png", "large.png"]
    assert Path("report.html").stat().st_size < 400_000


def test_only_a_report_is_overwritten(reference):
    command("report", reference), command("report", reference)
    Path("notes.html").write_text("mine")
    assert "is not a report" in command("report", reference, "-o", "notes.html", code=2).err
    assert Path("notes.html").read_text() == "mine"
    assert "is not a run" in command("report", "nowhere", "-o", "new.html", code=2).err
    assert sorted(path.name for path in Path().iterdir()) == ["notes.html", "report.html"]
