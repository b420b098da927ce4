"""The manual's links lead somewhere, and its command reference agrees with `--help`."""

import re

import pytest

from toolkit.cli.main import main

from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
OPTION = r"(?<![\w-])--?[a-z][a-z-]*"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def help_of(capsys, *command):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} - linked == set()


def test_the_reference_has_every_command_with_exactly_its_options(capsys):
    documented = {}
    for section in prose(ROOT / "docs/commands.md").split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        first_cells = " ".join(re.findall(r"^\| (`-.*?) \|", section, re.MULTILINE))
        if heading.islower():
            documented |= {command: set(re.findall(OPTION, first_cells)) for command in heading.split(" and ")}

    offered = {}
    for command in re.findall(r"^    (\w+)", help_of(capsys).partition("  COMMAND\n")[2], re.MULTILINE):
        names = " ".join(re.findall(r"^  (-.*?)(?:  |$)", help_of(capsys, command), re.MULTILINE))
        offered[command] = set(re.findall(OPTION, names)) - {"-h", "--help"}
    assert "--resume" in offered["train"]
    assert documented == offered
