"""Every block of Python in the manual is run, or has a reason why not."""

import pytest
from manual.fragments import blocks_of, fragments_of, run_fragment
from manual.lines import PAGES, exists, plan_of

TO_RUN = [
    (name, text) for name in PAGES for text, each in fragments_of(name).items() if not (each.test or each.why_not)
]


@pytest.mark.parametrize("name", PAGES)
def test_each_block_has_one_entry_and_each_entry_one_block(name):
    plan, blocks = plan_of(name), blocks_of(name)
    files = [text for file, text in plan.get("files", {}).items() if file.endswith(".py") and "files_from" not in plan]
    matched = [block for text in (*files, *fragments_of(name)) for block in blocks if text in block]
    assert sorted(matched) == sorted(blocks), "tests/manual/fragments.py explains the entries."
    assert len(matched) == len(files) + len(fragments_of(name))
    assert all(exists(each.test) for each in fragments_of(name).values() if each.test)


@pytest.mark.parametrize(("name", "text"), TO_RUN)
def test_the_fragment_does_what_the_page_says(name, text, tmp_path):
    run_fragment(name, text, tmp_path)
