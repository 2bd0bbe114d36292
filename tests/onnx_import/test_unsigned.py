"""uint16, uint32 and uint64, for which PyTorch has few kernels, on either side of the top bit."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.onnx_import.support import assert_same, ints, one_node, run

AT = ints(1, 0, -1, 0, 0, 1).reshape(2, 3)
ROWS = ints(1, 0).reshape(2, 1)
SCATTERS = ("none", "add", "mul", "max", "min")


def nodes(x):
    """Each operator with its inputs, of which the first is fed, and its attributes."""
    other, image = x[::-1, ::-1].copy(), np.tile(x, (2, 2)).reshape(1, 1, 4, 6)
    yield from [("Gather", [x, ints(1, -1, 0)], {}), ("GatherElements", [x, AT], {}), ("GatherND", [x, ROWS], {})]
    yield from [("ScatterElements", [x, AT[:1], other[:1]], {"reduction": name}) for name in SCATTERS]
    yield from [("ScatterND", [x, ROWS, other], {"reduction": name}) for name in SCATTERS]
    yield "TensorScatter", [image, image[:, :, 2:0:-1].copy(), ints(1)], {}
    yield "Compress", [x, np.array([True, False, True])], {"axis": 1}
    yield "ReverseSequence", [x, ints(2, 1, 2)], {}
    yield "Slice", [x, ints(-1), ints(-9), ints(1), ints(-2)], {}
    yield "OneHot", [np.array([2, 0], x.dtype), np.array(3, x.dtype), x[0, :2]], {}
    yield from [("TopK", [x, ints(2)], {"outputs": 2, "largest": largest}) for largest in (0, 1)]
    yield from [("Unique", [image[0, 0]], {"outputs": 4, **axis}) for axis in ({}, {"axis": 1})]
    yield from [(name, [x], {}) for name in ("NonZero", "Trilu", "Abs", "Sign", "ArgMax", "ArgMin")]
    yield from [(name, [x, np.int64(1)], {"exclusive": 1, "reverse": 1}) for name in ("CumSum",) if x.itemsize > 2]
    reductions = ("Max", "Min", "Sum", "Prod", "L1", "SumSquare") if x.itemsize > 2 else ()
    yield from [(f"Reduce{name}", [x, ints(1)], {}) for name in reductions]
    yield from [("Pad", [x, ints(1, 0, 0, 2)], {"mode": mode}) for mode in ("constant", "reflect")]
    yield from [("SpaceToDepth", [image], {"blocksize": 2}), ("Tile", [x, ints(2, 1)], {})]
    yield "DepthToSpace", [image.reshape(1, 4, 2, 3)], {"blocksize": 2, "mode": "CRD"}
    yield "Col2Im", [x[None] // 4, ints(1, 4), ints(1, 2)], {}
    yield "Resize", [x % 1000, None, np.float32([1, 2])], {}
    yield "Where", [AT > 0, x, other], {}


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_each_operator_gives_the_references_result(dtype):
    top = np.iinfo(dtype).max
    x = np.array([[top, 7, top // 2 + 1], [0, top // 2, 5]], dtype)
    for op_type, inputs, attributes in nodes(x):
        model = one_node(op_type, inputs, 24, **attributes)
        with np.errstate(over="ignore"):
            expected = ReferenceEvaluator(model).run(None, {"x0": inputs[0]})
        if op_type.startswith("Reduce"):  # numpy sums in uint64
            expected = [expected[0].astype(dtype)]
        try:
            assert_same(run(model, inputs[0]), expected)
        except (AssertionError, RuntimeError) as error:
            error.add_note(f"in {op_type} with {attributes}")
            raise
