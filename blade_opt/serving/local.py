"""Starts a real Triton server on this machine, from the build that `nvidia-pytriton` carries.

python -m blade_opt.serving.local REPOSITORY [--http-port 8000] [--grpc-port 8001]
"""

import argparse
import os
import re
import sys
import sysconfig
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from blade_opt.errors import BladeError
from blade_opt.saving.archive import digest
from blade_opt.saving.cache import default_folder

_PYTHONS = "3.12 or 3.13"  # that its server can embed
# Without its dependencies: it would bring in NumPy 1, and none of its Python code is used.
INSTALL_HINT = f"Install it on Python {_PYTHONS} with: pip install --no-deps nvidia-pytriton==0.7.0"
_HOST = "127.0.0.1"


def server_command(repository: Path, http: int, grpc: int) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment of a server whose models run in this Python."""
    try:
        site = Path(str(metadata.distribution("nvidia-pytriton").locate_file("")))
    except metadata.PackageNotFoundError:
        raise BladeError(f"No Triton server is installed. {INSTALL_HINT}") from None
    if not repository.is_dir():
        raise BladeError(f"No such model repository: {repository}.")
    if not re.fullmatch(r"[\w/.,+@=-]+", str(repository.resolve())):
        raise BladeError(
            f"Triton hands paths to a shell unquoted, so it cannot serve {repository}."
        )
    server = site / "pytriton" / "tritonserver"
    options = {
        "model-repository": repository.resolve(),
        "backend-directory": _backends(server),
        "http-address": _HOST,
        "http-port": http,
        "grpc-address": _HOST,
        "grpc-port": grpc,
        "allow-metrics": "false",
    }
    searched: dict[str, list[object]] = {
        "PATH": [Path(sys.executable).parent],
        "PYTHONPATH": [Path(__file__).parents[2], *map(os.path.abspath, sys.path)],
        "LD_LIBRARY_PATH": [site / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")],
    }
    environment = {
        name: os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
        for name, paths in searched.items()
    }
    arguments = [f"--{name}={value}" for name, value in options.items()]
    arguments.append("--disable-auto-complete-config")  # it would import each model twice
    return [str(server / "bin" / "tritonserver"), *arguments], {**os.environ, **environment}


def _backends(server: Path) -> Path:
    """The package has a stub for each Python version, and leaves it to its user to pick one."""
    stubs = server / "python_backend_stubs" / sysconfig.get_python_version()
    if not stubs.is_dir():
        raise BladeError(f"nvidia-pytriton has no backend for Python {stubs.name}. Use {_PYTHONS}.")
    folder = default_folder() / "triton" / digest(bytes(stubs))[:16] / "python"
    folder.mkdir(parents=True, exist_ok=True)
    for target in (*stubs.iterdir(), *(server / "backends" / "python").iterdir()):
        with suppress(FileExistsError):
            (folder / target.name).symlink_to(target)
    return folder.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Serves a model repository on {_HOST}.")
    parser.add_argument("repository", type=Path)
    parser.add_argument("--http-port", type=int, default=8000)
    parser.add_argument("--grpc-port", type=int, default=8001)
    given = parser.parse_args()
    try:
        command, environment = server_command(given.repository, given.http_port, given.grpc_port)
    except BladeError as error:
        sys.exit(f"Error: {error}")
    os.execve(command[0], command, environment)


if __name__ == "__main__":
    main()
