"""Evaluates the constant part of an ONNX graph. Exporters often cut and join a node's weights."""

import math
from collections import ChainMap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

STANDARD = ("", "ai.onnx")
# Each of these takes about as long as its result is large.
_OPERATORS = frozenset(
    """Abs Add Cast CastLike Concat Constant ConstantOfShape DequantizeLinear Div Equal Expand
    EyeLike Flatten Gather Identity Mul Neg Pad Pow Range ReduceL2 ReduceSum Reshape Shape Slice
    Split Sqrt Squeeze Sub Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
# All results together may be so many times the stored tensors, and so many elements more.
_GROWTH, _FREE_ELEMENTS = 16, 1 << 24
_MOST_ELEMENTS_OF_A_SHAPE = 64

Scope = ChainMap[str, Any]  # a tensor, the node that makes it, or None for an input


class NotConstantError(ValueError):
    pass


def scope_of(graph: onnx.GraphProto, outer: Scope) -> Scope:
    own: dict[str, Any] = dict.fromkeys(given.name for given in graph.input)
    own |= {tensor.name: tensor for tensor in graph.initializer}
    return outer.new_child(own | {name: node for node in graph.node for name in node.output})


class Constants:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self._folder, self._elements_left = folder, _FREE_ELEMENTS
        self._version = next(o.version for o in model.opset_import if o.domain in STANDARD)
        self._known: dict[tuple[int, str], Any] = {}

    def value(self, name: str, scope: Scope) -> Any:
        while name not in scope.maps[0] and len(scope.maps) > 1:
            scope = scope.parents
        if (source := scope.get(name)) is None:
            raise NotConstantError(f"the input {name!r}")
        # Holding the source keeps its id from being reused.
        if (key := (id(source), name)) not in self._known:
            if isinstance(source, onnx.TensorProto):
                self._known[key] = source, self._stored(source)
            else:
                for output, value in zip(source.output, self._run(source, scope), strict=True):
                    self._known[id(source), output] = source, value
        return self._known[key][1]

    def unspread(self, name: str, scope: Scope) -> Any:
        """Gives the value from before it was spread over the batch, whose size is not constant."""
        node = scope.get(name)
        if isinstance(node, onnx.NodeProto) and node.op_type in ("Expand", "Tile", "Slice"):
            return self.unspread(node.input[0], scope)
        return self.value(name, scope)

    def _stored(self, tensor: onnx.TensorProto) -> Any:
        try:
            array = numpy_helper.to_array(tensor, str(self._folder))
        except Exception as error:
            raise ValueError(
                f"the tensor {tensor.name!r} declares the shape {list(tensor.dims)}, but its data "
                f"is missing or does not fill that ({error})"
            ) from None
        self._elements_left += _GROWTH * array.size
        return array

    def _run(self, node: onnx.NodeProto, scope: Scope) -> list[Any]:
        given = {name: self.value(name, scope) for name in node.input if name}
        if node.domain not in STANDARD or node.op_type not in _OPERATORS:
            raise NotConstantError(f"the operator {node.op_type}")
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [self._stored(node.attribute[0].t)]
        self._spend(node, given)
        results = ReferenceEvaluator(node, opsets={"": self._version}).run(None, given)
        return [*map(np.asarray, results)]

    def _spend(self, node: onnx.NodeProto, given: dict[str, Any]) -> None:
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in given.items()
        }
        small = {
            name: numpy_helper.from_array(array, name)
            for name, array in given.items()
            if array.size <= _MOST_ELEMENTS_OF_A_SHAPE
        }
        schema = onnx.defs.get_schema(node.op_type, self._version)
        for found in onnx.shape_inference.infer_node_outputs(schema, node, types, small).values():
            dims = found.tensor_type.shape.dim
            if not found.tensor_type.HasField("shape") or not all(
                d.HasField("dim_value") for d in dims
            ):
                raise NotConstantError(f"a {node.op_type} of unknown size")
            shape = [dim.dim_value for dim in dims]
            self._elements_left -= abs(math.prod(shape))
            if self._elements_left < 0:
                raise ValueError(
                    f"its {node.op_type} node declares the shape {shape}, "
                    "which is far more than the file holds"
                )
