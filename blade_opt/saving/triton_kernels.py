"""The compiled Triton kernels of this process, so that a load need not compile them again."""

import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NAME = re.compile(r"\w[\w.-]*")
_log = logging.getLogger(__name__)


def pack_kernels() -> dict[str, dict[str, bytes]]:
    """Files of Triton's cache, by folder. Triton's own key names each, so a stale one is unused."""
    folders: dict[str, dict[str, bytes]] = {}
    for path in (*_kernel_files(), *_launchers()) if "triton" in sys.modules else ():
        if path.is_file():
            folders.setdefault(path.parent.name, {})[path.name] = path.read_bytes()
    return folders


def _kernel_files() -> Iterator[Path]:
    from triton.runtime.jit import JITFunction

    ours = [module for name, module in list(sys.modules.items()) if name.startswith("blade_opt.")]
    found: list[Any] = [each for module in ours for each in vars(module).values()]
    for function in (each for each in found if type(each) is JITFunction):
        for compiled, *_ in function.device_caches.values():
            for kernel in compiled.values():
                files = map(Path, kernel.metadata_group.values())
                yield from (file for file in files if file.suffix in (".cubin", ".json"))


def _launchers() -> Iterator[Path]:
    """Triton builds these with the C compiler, and keeps no list of the ones that it has loaded."""
    from triton import knobs

    cache, maps = Path(knobs.cache.dir).resolve(), Path("/proc/self/maps")
    lines = maps.read_text().splitlines() if maps.exists() else []
    loaded = {Path(line.split(maxsplit=5)[-1]) for line in lines if line.endswith(".so")}
    names = ("__triton_launcher", "cuda_utils")
    return (each for each in loaded if cache in each.parents and each.name.startswith(names))


def unpack_kernels(folders: dict[str, dict[str, bytes]]) -> None:
    from triton.runtime.cache import FileCacheManager

    for folder, files in folders.items():
        if not all(map(_NAME.fullmatch, (folder, *files))):
            raise ValueError("a kernel's file name is a path")
        try:
            cache = FileCacheManager(folder)
            paths = {name: cache.get_file(name) or cache.put(files[name], name) for name in files}
            for name in files:
                if name.endswith(".json") and cache.get_group(name) is None:
                    cache.put_group(name, paths)
        except OSError:
            _log.debug("Triton will compile the kernel again.", exc_info=True)
