"""The container: a header, blobs, a JSON manifest, and a checksum of all three."""

import hashlib
import json
import os
import secrets
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from blade_opt.errors import BladeError

FORMAT_VERSION = 1
_MAGIC = b"BLADEOPT"
_HEADER = struct.Struct("<8sI")  # magic, format version
_FOOTER = struct.Struct("<Q")  # the manifest's length; the checksum follows
_CHECKSUM_BYTES = 32
_CHUNK = 1 << 24


class SavedFileError(BladeError):
    """A file cannot be written, is damaged or foreign, or cannot run here as asked."""


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def is_saved_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    path = path.resolve()  # so that a link keeps pointing at the file
    with suppress(FileNotFoundError):  # one look, since another process may remove it meanwhile
        if not stat.S_ISREG(path.stat().st_mode):  # a rename would replace a device or a pipe
            raise SavedFileError("it is not a regular file")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Writer:
    """Equal blobs are written once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum, self._offset = file, hashlib.sha256(), 0
        self.places: dict[str, list[int]] = {}  # offset and length, by digest
        self._write(_HEADER.pack(_MAGIC, FORMAT_VERSION))

    def add(self, data: Any) -> list[int]:
        key = digest(data)
        if key not in self.places:
            self.places[key] = [self._offset, len(data)]
            self._write(data)
        return self.places[key]

    def finish(self, manifest: Any) -> None:
        text = json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode()
        self._write(text + _FOOTER.pack(len(text)))
        self._file.write(self._checksum.digest())

    def _write(self, data: Any) -> None:
        self._file.write(data)
        self._checksum.update(data)
        self._offset += len(data)


class Reader:
    """Checks the whole file before it hands out any of it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        end = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
        header = self._read(0, _HEADER.size)
        if not header.startswith(_MAGIC):
            raise SavedFileError("it is not a file from blade_opt.save")
        if end < _HEADER.size + _FOOTER.size:
            raise SavedFileError("it is damaged: it is cut short")
        if (version := _HEADER.unpack(header)[1]) != FORMAT_VERSION:
            raise SavedFileError(
                f"it has format version {version}, and this blade_opt reads version "
                f"{FORMAT_VERSION}. If a newer release wrote it, upgrade blade_opt"
            )
        checksum = hashlib.sha256()
        for start in range(0, end, _CHUNK):
            checksum.update(self._read(start, min(_CHUNK, end - start)))
        if checksum.digest() != self._read(end, _CHECKSUM_BYTES):
            raise SavedFileError("it is damaged: it was cut or altered, so its checksum is wrong")
        self._end = end - _FOOTER.size
        [length] = _FOOTER.unpack(self._read(self._end, _FOOTER.size))
        self.manifest = json.loads(self.blob([self._end - length, length]))

    def blob(self, place: list[int]) -> bytearray:
        offset, length = place
        if not _HEADER.size <= offset <= offset + length <= self._end:
            raise SavedFileError("it is damaged: it names bytes that it does not hold")
        self._file.seek(offset)
        data = bytearray(length)
        if self._file.readinto(data) != length:  # type: ignore[attr-defined]
            raise SavedFileError("it changed while it was being read")
        return data

    def _read(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)
