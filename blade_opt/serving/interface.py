"""What a served model offers its clients, and that as Triton's `config.pbtxt`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from blade_opt.errors import BladeError

Tensors = dict[str, torch.Tensor]  # on the CPU, by name

_TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.int8: "INT8",
    torch.int16: "INT16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "FP16",
    torch.float32: "FP32",
    torch.float64: "FP64",
}


def wire_dtype(dtype: torch.dtype) -> torch.dtype:
    """Clients work in NumPy, which has no bfloat16."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


@dataclass
class Port:
    name: str
    dtype: torch.dtype
    dims: list[int]  # without the batch; -1 where the size varies
    optional: bool = False
    ragged: bool = False  # whether requests that differ in its size may share a batch


@dataclass
class Interface:
    inputs: list[Port]
    outputs: list[Port]
    max_batch: int  # 0 if requests do not batch


class Service(ABC):
    """Answers requests. Whatever a method raises goes to the client as an error."""

    @abstractmethod
    def warm_up(self) -> Interface:
        """Runs a call, and returns what the service takes and gives."""

    @abstractmethod
    def admit(self, request: Tensors) -> Hashable:
        """Checks a request. Those with equal results may run together."""

    @abstractmethod
    def run(self, requests: list[Tensors]) -> list[Tensors]:
        """One answer for each request."""

    def answer(self, requests: list[Tensors]) -> list[Tensors | Exception]:
        """A request that fails does so alone."""
        answers: dict[int, Tensors | Exception] = {}
        groups: dict[Hashable, list[int]] = {}
        for index, request in enumerate(requests):
            try:
                groups.setdefault(self.admit(request), []).append(index)
            except BladeError as error:
                answers[index] = error
        pending = list(groups.values())
        for group in pending:
            try:
                answers.update(zip(group, self.run([requests[index] for index in group])))
            except Exception as error:  # the model's own, of any class
                if len(group) == 1:
                    answers[group[0]] = error
                else:
                    pending += [[index] for index in group]
        return [answers[index] for index in range(len(requests))]


def config_text(
    name: str, interface: Interface, on_gpu: bool, instances: int, delay_microseconds: int
) -> str:
    lines = [
        f"name: {_quoted(name)}",
        'backend: "python"',
        f"max_batch_size: {interface.max_batch}",
        *(_port("input", port) for port in interface.inputs),
        *(_port("output", port) for port in interface.outputs),
        f"instance_group {{ kind: KIND_{'GPU' if on_gpu else 'CPU'} count: {instances} }}",
    ]
    if interface.max_batch:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {delay_microseconds} }}")
    return "".join(f"{line}\n" for line in lines)


def _port(side: str, port: Port) -> str:
    if port.dtype not in _TYPES:
        raise BladeError(f"Triton has no type for the {side} {port.name!r}, a {port.dtype}.")
    fields = [f"name: {_quoted(port.name)}", f"data_type: TYPE_{_TYPES[port.dtype]}"]
    fields.append(f"dims: {port.dims}")
    fields += ["optional: true"] * port.optional + ["allow_ragged_batch: true"] * port.ragged
    return f"{side} {{ {' '.join(fields)} }}"


def _quoted(text: str) -> str:
    """Protobuf's text format, with every byte that could end the string as an octal escape."""
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(plain)}"'
