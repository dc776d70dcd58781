import re
from pathlib import Path

import pytest

from doc_examples import refreshed
from npucc_ir.diagnostics import Code

DOCS = Path(__file__).parents[1] / "docs"


FRACTION = re.compile(r"(?<![\w.])(\d+\.\d+(?:e-\d+)?|\d+e-\d+)(?![\w.]\w)")


def parts(page):
    """Each line's words and counts, which must be equal, and its fractions, which must be near."""
    lines = [FRACTION.split(line) for line in page.splitlines()]
    texts = [re.sub(r"[ ─]+", " ", "#".join(line[::2])) for line in lines]  # less their padding
    return texts, [float(number) for line in lines for number in line[1::2]]


def assert_same_page(actual, shown):
    (texts, fractions), (shown_texts, shown_fractions) = parts(actual), parts(shown)
    assert texts == shown_texts, "run tools/doc_examples.py"
    # Simulated errors differ in their last digits between processors.
    assert fractions == pytest.approx(shown_fractions, rel=0.03, abs=1e-6)


@pytest.mark.parametrize(
    "wrong", ["4 nodes, error 0.25", "3 nodes, error 0.3", "3 ops, error 0.25"]
)
def test_a_wrong_figure_is_caught(wrong):
    assert_same_page("3 nodes, error 0.251", "3 nodes, error  0.25")
    with pytest.raises(AssertionError):
        assert_same_page(wrong, "3 nodes, error 0.25")


@pytest.mark.parametrize("name", ["diagnostics.md", "support-cases.md"])
def test_the_examples_give_what_the_page_shows(name, tmp_path):
    page = (DOCS / name).read_text()
    assert_same_page(refreshed(page, tmp_path), page)


def test_every_code_has_an_entry_whose_example_gives_it():
    entries = re.split(r"(?m)^### ([EWN]\d{3})\b", (DOCS / "diagnostics.md").read_text())[1:]
    assert sorted(entries[::2]) == sorted(Code)
    for code, entry in zip(entries[::2], entries[1::2], strict=True):
        assert f"\n{Code(code).severity}[{code}]: " in entry
