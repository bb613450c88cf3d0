"""ONNX Runtime and OpenVINO, running torch.nn's own export."""

import importlib.util
import io
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .workload import Run, Workload

Model = Callable[[list[Any]], list[Any]]  # from the input and states to the output and states
ONNX_RUNTIME, OPENVINO, ONNX_RUNTIME_INT8 = "ONNX Runtime", "OpenVINO", "ONNX Runtime int8"


def _exported(workload: Workload) -> bytes:
    states, file = workload.states(), io.BytesIO()
    example = (workload.sequence(workload.input), tuple(states) if len(states) == 2 else states[0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(workload.layer(torch.nn).eval(), example, file, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


def onnx_runtime_model(model: bytes, threads: int) -> Model:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))  # type: ignore[no-any-return]


def _onnx_runtime_int8(model: bytes, threads: int) -> Model:
    """It has an int8 form of the LSTM alone."""
    from onnxruntime.quantization import quantize_dynamic

    logging.getLogger().setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        before.write_bytes(model)
        quantize_dynamic(before, after, reduce_range=True)  # as it advises without VNNI
        return onnx_runtime_model(after.read_bytes(), threads)


def openvino_core() -> Any:
    # Without this module OpenVINO's import sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino.Core()


def _openvino(model: bytes, threads: int) -> Model:
    core = openvino_core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()  # type: ignore[no-any-return]


_BUILDERS = {
    ONNX_RUNTIME: ("onnxruntime", onnx_runtime_model),
    OPENVINO: ("openvino", _openvino),
    ONNX_RUNTIME_INT8: ("onnxruntime", _onnx_runtime_int8),
}


def installed_peers(int8: bool = False) -> list[str]:
    if importlib.util.find_spec("onnx") is None:
        return []
    found = [name for name, (module, _) in _BUILDERS.items() if importlib.util.find_spec(module)]
    return [name for name in found if int8 or name != ONNX_RUNTIME_INT8]


def peer_models(workload: Workload, names: list[str], threads: list[int]) -> dict[str, list[Model]]:
    model = _exported(workload) if names else b""
    return {name: [_BUILDERS[name][1](model, count) for count in threads] for name in names}


def peer_arrays(workload: Workload) -> list[Any]:
    return [tensor.numpy() for tensor in (workload.sequence(workload.input), *workload.states())]


def peer_runners(workload: Workload, names: list[str], threads: list[int]) -> dict[str, list[Run]]:
    arrays = peer_arrays(workload)

    def runner(model: Model) -> Run:
        return lambda: model(arrays)[:1]

    return {
        name: [*map(runner, models)]
        for name, models in peer_models(workload, names, threads).items()
    }
