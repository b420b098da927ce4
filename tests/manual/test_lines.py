"""Every command line of the manual is run, or has a reason why not. tests/slurm and tests/container run the rest."""

import json

import pytest
from manual.lines import PAGES, PLANS, command_lines, exists, follow, pages_that_need, plan_of


@pytest.mark.parametrize(
    "name", sorted({*PAGES, *(str(path.relative_to(PLANS))[:-5] for path in PLANS.rglob("*.toml"))})
)
def test_each_line_of_a_page_has_an_entry_and_each_entry_a_line(name):
    shown, listed = list(command_lines(PAGES[name].read_text())), plan_of(name)["lines"]
    missing = "".join(f"\n{json.dumps(line)} = {{}}" for line in shown if line not in listed)
    assert not missing, f"Add under [lines] in {PLANS / name}.toml, as tests/manual/lines.py explains:{missing}"
    assert [line for line in listed if line not in shown] == []
    for entry in listed.values():
        assert entry.needs in (None, "slurm", "docker", "s3")
        assert not entry.test or exists(entry.test)


def test_lines_are_read_as_a_shell_reads_them():
    page = "```sh\n# note\na '#b' \\\n  c  # d\n```\n```console\n$ e\nshown\n```\n```python\nf()\n```\n"
    assert list(command_lines(page)) == ["a '#b' c", "e"]


@pytest.mark.long
@pytest.mark.parametrize("name", pages_that_need(None))
def test_the_lines_run(name, project, once):
    follow(name, None, project, once)
