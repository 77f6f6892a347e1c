"""Telling our model files from Torch's, which are zip archives whose checksums it ignores."""

import zipfile
import zlib
from pathlib import Path

from blade_opt.errors import summarize
from blade_opt.saving.archive import SavedFileError, is_saved_file

_KINDS = {"constants.pkl": "torchscript", "archive_format": "pt2"}  # by a member that it alone has


def checked_kind(path: Path) -> str | None:
    """One of blade, torchscript and pt2, or None. Raises SavedFileError for a damaged archive."""
    if is_saved_file(path):
        return "blade"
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
