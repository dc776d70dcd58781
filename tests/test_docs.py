import re
from pathlib import Path

import pytest

from doc_examples import refreshed
from npucc_ir.diagnostics import Code

DOCS = Path(__file__).parents[1] / "docs"


def wording(page):
    """Simulated errors differ in their last digits between processors, and so does padding."""
    return re.sub(r"(?<![A-Za-z\d])[\d.]+(e-\d+)?|[ ─]+", "", page).splitlines()


@pytest.mark.parametrize("name", ["diagnostics.md", "support-cases.md"])
def test_the_examples_give_what_the_page_shows(name, tmp_path):
    page = (DOCS / name).read_text()
    assert wording(refreshed(page, tmp_path)) == wording(page), "run tools/doc_examples.py"


def test_every_code_has_an_entry_whose_example_gives_it():
    entries = re.split(r"(?m)^### ([EWN]\d{3})\b", (DOCS / "diagnostics.md").read_text())[1:]
    assert sorted(entries[::2]) == sorted(Code)
    for code, entry in zip(entries[::2], entries[1::2], strict=True):
        assert f"\n{Code(code).severity}[{code}]: " in entry
