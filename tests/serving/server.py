"""A real Triton server on 127.0.0.1, and its real clients."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

PROTOCOLS = {"http": tritonclient.http, "grpc": tritonclient.grpc}
HOST = "127.0.0.1"
_START_SECONDS = 240
_REQUEST_SECONDS = 120


@dataclass
class Server:
    ports: dict[str, int]

    @contextmanager
    def client(self, protocol="grpc"):
        options = {"network_timeout": _REQUEST_SECONDS} if protocol == "http" else {}
        address = f"{HOST}:{self.ports[protocol]}"
        client = PROTOCOLS[protocol].InferenceServerClient(address, **options)
        try:
            yield client
        finally:
            client.close()
            client.close = lambda: None  # its finalizer would close it again, from any thread

    def infer(self, model, inputs, protocol="grpc"):
        """Every output, by name."""
        given = []
        for name, values in inputs.items():
            array = np.ascontiguousarray(values)
            kind = np_to_triton_dtype(array.dtype)
            given.append(PROTOCOLS[protocol].InferInput(name, list(array.shape), kind))
            given[-1].set_data_from_numpy(array)
        options = {"client_timeout": _REQUEST_SECONDS} if protocol == "grpc" else {}
        with self.client(protocol) as client:
            result = client.infer(model, given, **options)
        response = result.get_response(**({"as_json": True} if protocol == "grpc" else {}))
        return {each["name"]: result.as_numpy(each["name"]) for each in response["outputs"]}

    def executions(self, model):
        """How many batches the model has run. Triton counts one only after it has answered."""
        deadline = time.monotonic() + _REQUEST_SECONDS
        with self.client() as client:
            while True:
                count = client.get_inference_statistics(model).model_stats[0].execution_count
                if count or time.monotonic() > deadline:
                    return count
                time.sleep(0.05)


def _free_ports():
    with ExitStack() as stack:
        held = {name: stack.enter_context(socket.create_server((HOST, 0))) for name in PROTOCOLS}
        return {name: each.getsockname()[1] for name, each in held.items()}


@contextmanager
def serving(repository):
    """Starts the server with the documented command, and waits until every model is ready."""
    server, log = Server(_free_ports()), repository.with_suffix(".log")
    ports = [f"--{name}-port={port}" for name, port in server.ports.items()]
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "blade_opt.serving.local", repository, *ports],
            env={**os.environ, "XDG_CACHE_HOME": str(repository.with_suffix(".cache"))},
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_ready(server):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.3)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()


def _is_ready(server):
    with suppress(OSError), server.client("http") as client:
        return client.is_server_ready()
    return False
