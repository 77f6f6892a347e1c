"""What Triton's Python backend runs. Only the server can import this module."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as triton
from torch.utils.dlpack import from_dlpack, to_dlpack

from blade_opt.errors import BladeError, summarize
from blade_opt.serving.interface import Tensors
from blade_opt.serving.version import open_service


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        """Triton reports the model ready only once this returns."""
        self._on_gpu = args["model_instance_kind"] == "GPU"
        device = f"cuda:{args['model_instance_device_id']}" if self._on_gpu else "cpu"
        if self._on_gpu:
            torch.cuda.set_device(device)
        self._service = open_service(Path(args["model_repository"], args["model_version"]), device)
        self._service.warm_up()

    def execute(self, requests: list[Any]) -> list[Any]:
        given = [
            {each.name(): from_dlpack(each.to_dlpack()) for each in request.inputs()}
            for request in requests
        ]
        answers = self._service.answer(given)
        if self._on_gpu and any(isinstance(each, Exception) for each in answers):
            _exit_if_gpu_is_lost()
        return list(map(_response, answers))


def _response(answer: Tensors | Exception) -> Any:
    if isinstance(answer, BladeError):
        error = triton.TritonError(str(answer), triton.TritonError.INVALID_ARG)
        return triton.InferenceResponse(error=error)
    if isinstance(answer, Exception):
        return triton.InferenceResponse(error=triton.TritonError(summarize(answer)))
    # Triton wants the usual strides even on dimensions of size 1, which `contiguous` ignores.
    dense = {n: t.contiguous().view(-1).view(t.shape) for n, t in answer.items()}
    return triton.InferenceResponse(
        [triton.Tensor.from_dlpack(name, to_dlpack(tensor)) for name, tensor in dense.items()]
    )


def _exit_if_gpu_is_lost() -> None:
    """After a failed check inside a kernel, only a new process can use the GPU again."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        print(f"blade_opt: this instance must restart: {summarize(error)}", file=sys.stderr)
        os._exit(1)
