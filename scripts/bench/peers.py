"""ONNX Runtime and OpenVINO, running torch.nn's own export in float32."""

import importlib.util
import io
import sys
import warnings
from typing import Any

import torch

from .workload import Run, Workload


def _exported(workload: Workload) -> bytes:
    states, file = workload.states(), io.BytesIO()
    example = (workload.sequence(workload.input), tuple(states) if len(states) == 2 else states[0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(workload.layer(torch.nn).eval(), example, file, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


def _onnx_runtime(model: bytes, arrays: list[Any], threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feed)[:1]


def _openvino(model: bytes, arrays: list[Any], threads: int) -> Run:
    # Without this module OpenVINO's import sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: [request.infer(arrays, share_inputs=True, share_outputs=True)[0]]


_BUILDERS = {"ONNX Runtime": ("onnxruntime", _onnx_runtime), "OpenVINO": ("openvino", _openvino)}


def installed_peers() -> list[str]:
    if importlib.util.find_spec("onnx") is None:
        return []
    return [name for name, (module, _) in _BUILDERS.items() if importlib.util.find_spec(module)]


def peer_runners(workload: Workload, names: list[str], threads: list[int]) -> dict[str, list[Run]]:
    model = _exported(workload) if names else b""
    arrays = [tensor.numpy() for tensor in (workload.sequence(workload.input), *workload.states())]
    return {name: [_BUILDERS[name][1](model, arrays, count) for count in threads] for name in names}
