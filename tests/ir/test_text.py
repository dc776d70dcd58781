import pytest
import torch

from npucc.frontend.capture import capture
from npucc.frontend.importer import import_capture
from npucc.interp.const_eval import evaluate
from npucc_ir.text import ParseError, parse_graph, print_graph
from npucc_ir.verifier import verify
from support import Net, on_host

TEXT = """\
input %x : f32[1,2,4,8]
input %"odd \\"name\\"" : bool[1,1,1,4]
const %const_0 : bool[1,1,1,4] = literal [true, true, false, true]
const %const_1 : f32[8,8] = weight "fc.weight"
const %const_2 : f32[8,8] = derived 0 transpose(%const_1) {"order": [1, 0]}
guard_0: guard(%"odd \\"name\\"", %const_0)
%linear_0 = linear(%x, %const_2) : f32[1,2,4,8] @ {"sites": [["mm", "fc", "m.py:3"]]}
%attention_0 = attention(%x, %x, %linear_0) {"scale": 0.5, "ranges": [[0, 4, 0, 4, true, false]]}\
 : f32[1,2,4,8]
%topk_0.0, %topk_0.1 = topk(%attention_0) {"k": 2, "axis": 3} : f32[1,2,4,2], i64[1,2,4,2]
%pad_0 = pad(%x) {"before": [0, 0, 0, 1], "after": [0, 0, 0, 0], "value": -Infinity} : f32[1,2,4,9]
output %topk_0.1, %pad_0, %x
"""


def test_text_round_trips():
    graph = parse_graph(TEXT)
    verify(graph)
    assert print_graph(graph) == TEXT
    assert graph.inputs[1].name == 'odd "name"'


def test_a_captured_graph_computes_the_same_after_a_round_trip():
    model = Net(lambda m, x: on_host(x[:, m.order]).cumsum(0), order=torch.randperm(40))
    x = torch.randn(3, 40)
    text = print_graph(import_capture(capture(model, (x,), {})).graph)
    graph = parse_graph(text)
    assert print_graph(graph) == text
    assert torch.equal(evaluate(graph.outputs[0], {graph.inputs[0]: x}), model(x))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%y = relu(%z)", "%z is not defined"),
        ("%y = warp(%x)", "there is no op warp"),
        ("%y = relu(%x) : f32[3]", r"gives f32\[2\], not f32\[3\]"),
        ('%y = softmax(%x) {"axis": 4}', "the axis must be"),
        ('%y = relu(%x) {"slope": 4}', "slope"),
        ("%x = relu(%x)", "defined twice"),
        ("nonsense", "expected a statement"),
    ],
)
def test_a_parse_error_names_its_line_and_cause(line, cause):
    with pytest.raises(ParseError, match=f"line 2: .*{cause}"):
        parse_graph(f"input %x : f32[2]\n{line}")
