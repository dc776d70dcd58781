"""Prints the schema of `explain-coloring --json`.

python tools/report_schema.py > docs/report.schema.json
"""

from __future__ import annotations

import json

from npucc.explain.explanation import Explanation


def schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | Explanation.model_json_schema(), indent=1) + "\n"


if __name__ == "__main__":
    print(schema(), end="")
