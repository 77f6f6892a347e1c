"""Full fp32 products for a backend that always rounds their operands to TF32.

Each operand is split into a part that TF32 holds exactly and a small rest. Three products of those
parts, which tensor cores still do faster than one in fp32, carry about 20 bits.
"""

from typing import Any

import onnx_ir as ir
from torch.onnx._internal.exporter._building import OpRecorder

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


class SplittingRecorder(OpRecorder):
    splits = False  # set while an op that must not use TF32 is converted

    def eval(self, schema: Any, args: Any, kwargs: Any) -> Any:
        record, op = super().eval, self.opset
        if not self.splits or schema.name not in _PRODUCTS:
            return record(schema, args, kwargs)
        (left, left_rest), (right, right_rest) = map(self._split, args[:2])
        main = record(schema, [left, right, *args[2:]], kwargs)
        rests = [record(schema, pair, kwargs) for pair in ([left_rest, right], [left, right_rest])]
        rest = op.Add(*rests)
        # Beside an infinite operand the rest is NaN, where Torch has the infinity.
        return op.Where(op.IsInf(main), main, op.Add(main, rest))

    def _split(self, operand: Any) -> tuple[Any, Any]:
        op: Any = self.opset
        coarse = op.Cast(op.Cast(operand, to=ir.DataType.BFLOAT16), to=ir.DataType.FLOAT)
        return coarse, op.Sub(operand, coarse)
