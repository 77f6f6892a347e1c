"""A folder of entries by key, which processes share without a lock.

An entry appears in one rename, and a reader keeps the file that it opened. So the worst that a race
can cause is one build too many.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from blade_opt.saving.archive import SavedFileError, replacing

_SUFFIX = ".entry"
_MAX_ENTRIES = 2048  # each write lists them all
_ABANDONED_SECONDS = 3600  # a partial file this old belongs to a process that was killed


def default_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "blade_opt")


@dataclass
class Store:
    """Every method may raise OSError."""

    folder: Path
    limit: int  # bytes

    def open(self, key: str) -> BinaryIO | None:
        path = self.folder / f"{key}{_SUFFIX}"
        try:
            file = path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            return None
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:  # an entry holds code
            file.close()
            raise SavedFileError("another user could have written it")
        with suppress(OSError):  # a read-only cache still serves
            os.utime(file.fileno())
        return file

    @contextmanager
    def writing(self, key: str) -> Iterator[BinaryIO]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        path = self.folder / f"{key}{_SUFFIX}"
        with replacing(path, 0o600) as file:
            yield file
        self._evict()

    def _evict(self) -> None:
        """Keeps the most recently used entries that fit."""
        found = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                found.append((entry.name, entry.stat()))
        room, places = self.limit, _MAX_ENTRIES
        for name, status in sorted(found, key=lambda each: -each[1].st_mtime_ns):
            if name.endswith(_SUFFIX) and status.st_size <= room and places:
                room, places = room - status.st_size, places - 1
            elif name.endswith(_SUFFIX) or _is_abandoned(name, status):
                (self.folder / name).unlink(missing_ok=True)


def _is_abandoned(name: str, status: os.stat_result) -> bool:
    partial = name.startswith(".") and name.endswith(".partial")
    return partial and time.time() - status.st_mtime > _ABANDONED_SECONDS
