import pytest

from npucc_ir import ops
from npucc_ir.text import parse_graph
from npucc_ir.types import DType
from npucc_ir.verifier import InvalidGraphError, verify


@pytest.fixture
def graph():
    return parse_graph("input %x : f32[2]\n%a = exp(%x)\n%b = relu(%a)\noutput %b")


def test_use_before_definition(graph):
    first = graph.nodes[0]
    graph.erase(first)
    graph.insert(first)
    with pytest.raises(InvalidGraphError, match="uses %a before it is defined"):
        verify(graph)


def test_result_of_the_wrong_type(graph):
    graph.nodes[1].op = ops.Cast(DType.I64)
    with pytest.raises(InvalidGraphError, match="not of the types that its op gives"):
        verify(graph)


def test_stale_use_list(graph):
    graph.nodes[1].operands = [graph.inputs[0]]
    with pytest.raises(InvalidGraphError, match="%a lists b, which doesn't use it"):
        verify(graph)


def test_undefined_output(graph):
    graph.erase(graph.nodes[1])
    with pytest.raises(InvalidGraphError, match="output 0 is never defined"):
        verify(graph)
