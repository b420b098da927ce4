"""The manual's links lead somewhere, and its reference and its messages are those of the code."""

import ast
import re
import runpy

import pytest
from manual.lines import PAGES

from harness import ROOT


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them of the headings. The site's are checked as it is built."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_and_anchors_resolve(name):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(PAGES[name])
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_on_the_site_and_can_be_reached_from_the_readme():
    listed = re.findall(r"\S+\.md$", (ROOT / "docs/site/mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(ROOT / each for each in listed) == sorted(PAGES.values())
    reached = [ROOT / "README.md"]
    for page in reached:
        reached += {target for target, _ in links(page) if target.suffix == ".md"}.difference(reached)
    assert sorted(reached) == sorted(PAGES.values())


def test_the_reference_is_what_the_code_gives():
    written = runpy.run_path(str(ROOT / "docs/site/reference.py"))["pages"]()
    assert {path: path.read_text() for path in written} == written, "Run make docs."


def test_each_message_that_the_manual_quotes_is_in_the_code():
    nodes = (node for path in ROOT.glob("toolkit/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"^\| (`.*?`) \|", PAGES["stops"].read_text(), re.MULTILINE)
    parts = [part for cell in cells for message in re.findall("`(.*?)`", cell) for part in message.split(" ... ")]
    assert len(parts) > 40
    assert [part for part in parts if part not in texts] == []
