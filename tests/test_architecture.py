"""The rules of the layout that import-linter can't state."""

import ast
import importlib.metadata
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import grimp
import networkx as nx
import pytest

import npucc

ROOT = Path(__file__).parents[1]
FILES = [path for top in ("npucc", "ir", "targets") for path in (ROOT / top).rglob("*.py")]
# Torch with Transformers, the extras, and the solver.
SLOW_TO_IMPORT = {"torch", "transformers", "onnx", "soundfile", "soxr", "ortools"}


@cache
def imports():
    packages = ("npucc", "npucc_ir", "npucc_targets")
    return grimp.build_graph(
        *packages,
        include_external_packages=True,
        exclude_type_checking_imports=True,
        cache_dir=None,
    )


def test_no_modules_import_each_other():
    graph = imports()
    edges = [
        (m, other) for m in graph.modules for other in graph.find_modules_directly_imported_by(m)
    ]
    assert list(nx.simple_cycles(nx.DiGraph(edges))) == []


def late_imports(path):
    functions = (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.FunctionDef))
    for node in (each for function in functions for each in ast.walk(function)):
        if isinstance(node, ast.Import):
            yield node.names[0].name
        elif isinstance(node, ast.ImportFrom):
            submodule = f"{node.module}.{node.names[0].name}"
            yield submodule if submodule in imports().modules else node.module


def test_an_import_in_a_function_keeps_something_slow_unloaded():
    def is_slow(module):
        if module.partition(".")[0] in SLOW_TO_IMPORT:
            return True
        return not SLOW_TO_IMPORT.isdisjoint(imports().find_upstream_modules(module))

    needless = {module for path in FILES for module in late_imports(path) if not is_slow(module)}
    assert needless == {"npucc_ir.text"}  # it loads NumPy, which explaining a report doesn't need


def test_the_private_parts_of_torch_are_used_in_one_module():
    private = re.compile(
        r"(?<![\"\w])torch(?!\.ops)(\.\w+)*\._[a-zA-Z]"
        r"|\._(opname|schema|overloadname|op_dk|buffers|non_persistent\w+|is_param)\b"
    )
    lines = {path: path.read_text().splitlines() for path in FILES}
    users = {
        path.name for path in FILES for line in lines[path] if private.search(line.split("#")[0])
    }
    assert users == {"torch_private.py"}


def test_the_version_is_the_packages():
    assert npucc.__version__ == importlib.metadata.version("npucc")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such module to take away")
def test_a_system_without_the_resource_module_compiles():
    code = """if True:
        import sys, torch
        sys.modules["resource"] = None
        import npucc
        x = torch.ones(2, 4)
        print(npucc.compile(torch.nn.Linear(4, 3), (x,), allocator="greedy")(x).shape[1])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3\n"
