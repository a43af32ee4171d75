"""Builds an ONNX graph in memory, and opens models with ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

_OPSET, _IR_VERSION = 20, 9
_RUNTIME = "com.microsoft"  # the domain of ONNX Runtime's own operators
_BLOCK = 128

Value = str | float | list[int] | NDArray[Any]  # The name of a node's output, or a constant.


def open_session(model: Path | bytes, weights: dict[str, NDArray[Any]] | None = None) -> Any:
    """Open a model that uses one core for each call. `weights` are those that it lacks."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in (weights or {}).values()]
    if weights:
        options.add_external_initializers(list(weights), values)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class Graph:
    """Collects nodes. Each method returns the name of the value that it adds."""

    def __init__(self) -> None:
        import onnx

        self._onnx = onnx
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._constants: list[Any] = []
        self._weights: dict[str, NDArray[Any]] = {}

    def input(self, name: str, *shape: int | str) -> str:
        """Add an input of floats. A dimension that is given by name may vary."""
        self._inputs.append(self._floats(name, shape))
        return name

    def __call__(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Add a node."""
        names, output = [self._name(each) for each in inputs], f"node{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def product(self, x: str, weights: NDArray[Any]) -> str:
        """Multiply by the transpose of `weights`, in 8 bits with a scale for each block.

        That takes a quarter of the memory and is faster. With one scale for a whole matrix, a few
        large values would cost the others their precision.
        """
        rows, columns = weights.shape
        if columns % _BLOCK:
            return self("MatMul", x, weights.T)
        blocks = weights.reshape(rows, -1, _BLOCK)
        scales = np.maximum(abs(blocks).max(axis=2), 1e-12) / 127
        packed = (blocks / scales[..., None] + 128.5).astype(np.uint8)
        shape = {"K": columns, "N": rows, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}
        return self("MatMulNBits", x, packed, scales, domain=_RUNTIME, **shape)

    def session(self, output: str) -> Any:
        """Return a session that computes `output`."""
        helper = self._onnx.helper
        outputs = [self._floats(output, None)]
        graph = helper.make_graph(self._nodes, "encoder", self._inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_RUNTIME, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return open_session(model.SerializeToString(), self._weights)

    def _floats(self, name: str, shape: tuple[int | str, ...] | None) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self._onnx.TensorProto.FLOAT, shape)

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        name, proto = f"constant{len(self._constants)}", self._onnx.TensorProto
        kind = np.int64 if isinstance(value, list) else np.float32
        is_packed = isinstance(value, np.ndarray) and value.dtype == np.uint8
        array = np.asarray(value, None if is_packed else kind, order="C")
        if array.ndim < 2:
            tensor = self._onnx.numpy_helper.from_array(array, name)
        else:  # Matrices stay out of the graph, which is copied several times as it is loaded.
            tensor = proto(
                name=name, dims=array.shape, data_type=proto.UINT8 if is_packed else proto.FLOAT
            )
            tensor.data_location = proto.EXTERNAL
            tensor.external_data.add(key="location", value=name)
            self._weights[name] = array
        self._constants.append(tensor)
        return name
