import pytest

RANK_TWO = """
name = "rank-two"
description = "A matrix unit that takes only matrices"
extends = "aries-rb"

[[constraints]]
kind = "max-rank"
ops = ["linear"]
limit = 2
basis = "assumed"
"""


@pytest.fixture
def rank_two_target(tmp_path):
    (tmp_path / "rank-two.toml").write_text(RANK_TWO)
    return tmp_path / "rank-two.toml"
