"""Torch's own model files, which are zip archives whose checksums its readers ignore."""

import zipfile
import zlib
from pathlib import Path

from blade_opt.errors import summarize
from blade_opt.saving.archive import SavedFileError

_KINDS = {"constants.pkl": "torchscript", "archive_format": "pt2"}  # by a member that it alone has


def checked_kind(path: Path) -> str | None:
    """None for any other file. Raises SavedFileError for one that is damaged."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
            kind = next((kind for member, kind in _KINDS.items() if member in members), None)
            if kind and (altered := archive.testzip()):
                raise SavedFileError(f"it is damaged: the checksum of {altered!r} is wrong")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise SavedFileError(f"it is damaged: {summarize(error)}") from error
    return kind
