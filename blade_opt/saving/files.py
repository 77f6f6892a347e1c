"""Writing and reading one file of optimized modules, whoever asks for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import torch

from blade_opt.errors import summarize
from blade_opt.kernels.registry import CHOICES
from blade_opt.runtime.session import Session
from blade_opt.saving.archive import Reader, SavedFileError, Writer
from blade_opt.saving.engines import Arrival
from blade_opt.saving.forwards import Unpacker
from blade_opt.saving.machine import describe_machine, version_of
from blade_opt.saving.modules import unpack_session
from blade_opt.saving.triton_kernels import pack_kernels, unpack_kernels
from blade_opt.saving.values import Decoder, Encoder

# What the wrong type or a missing key raises, in a file whose checksum is right.
MALFORMED = (KeyError, IndexError, TypeError, ValueError, SyntaxError)


class Output:
    """A manifest of named sections, which may share tensors."""

    def __init__(
        self, file: BinaryIO, device: torch.device, given: Sequence[torch.Tensor] = ()
    ) -> None:
        self._writer, self._device = Writer(file), device
        self._encoder = Encoder(self._writer.add, given)
        self._sections: dict[str, Any] = {}
        self.holds: Callable[[torch.Tensor], bool] = self._encoder.storages.__contains__

    def add(self, name: str, value: Any) -> None:
        self._sections[name] = self._encoder.encode(value)

    def finish(self, with_kernels: bool = True) -> None:
        on_gpu = self._device.type == "cuda"
        self.add("choices", CHOICES if on_gpu else {})
        self.add("kernels", pack_kernels() if on_gpu and with_kernels else {})
        self._writer.finish(
            {
                "written_by": version_of("blade_opt"),
                "device": str(self._device),
                "machine": describe_machine(self._device),
                "storages": self._encoder.storages.entries,
                "sections": self._sections,
            }
        )


class Input:
    """`device` defaults to the one that the file was saved from, or the nearest that exists."""

    def __init__(self, file: BinaryIO, device: Any, given: Sequence[torch.Tensor] = ()) -> None:
        reader = Reader(file)
        self._manifest = reader.manifest
        self._origin = origin = torch.device(reader.manifest["device"])
        self.device = _nearest(origin) if device is None else checked_device(device)
        moves = dict.fromkeys((str(origin), origin.type), self.device)
        self._decoder = Decoder(reader, moves, given)
        self._unpackers: list[Unpacker] = []
        here = describe_machine(self.device)
        self._changes = {
            key: f"{key} was {was} and is {here.get(key)}"
            for key, was in reader.manifest["machine"].items()
            if was != here.get(key)
        }
        if self.device.type == "cuda" and self.arrival(strict=False).fits("fused"):
            for problem, timed in self.section("choices").items():
                CHOICES.setdefault(problem, {}).update(timed)
            if kernels := self.section("kernels"):
                unpack_kernels(kernels)

    def section(self, name: str) -> Any:
        """None if there is none."""
        return self._decoder.decode(self._manifest["sections"].get(name))

    def arrival(self, strict: bool) -> Arrival:
        return Arrival(self.device, self._origin.type, self._changes, strict)

    def unpacker(self, saved_session: dict[str, Any]) -> Unpacker:
        session = unpack_session(saved_session, self.device)
        arrival = self.arrival(strict=session.config.on_miss == "raise")
        if arrival.strict and self.device.type != self._origin.type:
            raise SavedFileError(f"on_miss is raise, and it was built for {self._origin.type}")
        moved_to = None if self.device == self._origin else self.device
        self._unpackers.append(Unpacker(session, arrival, moved_to))
        return self._unpackers[-1]

    def start_serving(self) -> list[str]:
        """Completes each session. Returns what did not come as it was saved."""
        notes = [
            f"{name} cannot be imported, so a stand-in with the same fields takes its place."
            for name in self._decoder.stand_ins
        ]
        for unpacker in self._unpackers:
            notes += unpacker.arrival.notes
            _complete(unpacker.session, notes)
        return list(dict.fromkeys(notes))


def _complete(session: Session, notes: list[str]) -> None:
    layouts = (layout for stretch in session.stretches for layout in stretch.layouts)
    session.plan.clusters = [cluster for layout in layouts for cluster in layout.clusters]
    for note in notes:
        session.plan.note(note)
    session.start_serving()


def _nearest(origin: torch.device) -> torch.device:
    if origin.type == "cuda" and origin.index >= torch.cuda.device_count():
        return checked_device("cuda" if torch.cuda.is_available() else "cpu")
    return origin


def checked_device(given: Any) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise SavedFileError(f"{given!r} is not a device") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise SavedFileError(f"this machine has no device {device}")
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Gives every failure one form: what was tried, and why it failed."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except SavedFileError as error:
        raise SavedFileError(f"Cannot {action}: {error}.") from error.__cause__
    except OSError as error:
        raise SavedFileError(f"Cannot {action}: {error.strerror or error}.") from error
    except MALFORMED as error:
        raise SavedFileError(
            f"Cannot {action}: unexpected content ({summarize(error)})."
        ) from error
