"""What a user sees while `optimize` works: one progress bar, and none of the exporters' chatter."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_log = logging.getLogger(__name__)
_CHATTY = ("torch", "onnx_ir", "onnxscript")


class Steps:
    """Counts steps as they become known, since capture decides how many engines there are."""

    def __init__(self) -> None:
        console = Console(file=sys.stderr)
        self.bar = Progress(
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self.bar.add_task("Running the samples", total=None)
        self._expected = 0

    def expect(self, count: int) -> None:
        self._expected += count
        self.bar.update(self._task, total=self._expected + 1)

    def finish_one(self) -> None:
        self.bar.advance(self._task)

    def show(self, text: str) -> None:
        _log.info(text)
        self.bar.update(self._task, description=escape(text))


@contextmanager
def quietly() -> Iterator[None]:
    """Whatever these libraries would warn of here ends up as a reason in the report."""
    names = [n for n in logging.root.manager.loggerDict if n.split(".")[0] in _CHATTY]
    loggers = [logging.getLogger(name) for name in {*names, *_CHATTY}]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in zip(loggers, levels):
            logger.setLevel(level)
