"""A save loses nothing, and a load trusts nothing that it can check."""

import errno
import hashlib
import json
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import blade_opt
from blade_opt import SavedFileError
from blade_opt.capture import torchscript
from blade_opt.saving import archive, engines, files
from tests.saving.support import batches, mlp, reloaded
from tests.support import assert_close, check, engine_calls, optimize, report


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "model.blade"
    blade_opt.save(optimize(mlp(), batches()), path)
    return path


def edit_manifest(path, edit):
    """As a tool that follows docs/saved-files.md would, with a checksum that is right."""
    data = path.read_bytes()
    [length] = struct.unpack("<Q", data[-40:-32])
    manifest = json.loads(data[-40 - length : -40])
    text = (edit(manifest) or json.dumps(manifest)).encode()
    body = data[: -40 - length] + text + struct.pack("<Q", len(text))
    path.write_bytes(body + hashlib.sha256(body).digest())


def test_a_file_of_format_1_still_loads():
    """Never write this file again: it stands for those that users already have."""
    fast = blade_opt.load(Path(__file__).with_name("format_1.blade"))
    weight = torch.arange(16.0).view(4, 4) / 8 - 1
    for rows, calls in ((3, 1), (30, 1)):
        x = torch.randn(rows, 4)
        assert_close(fast(x), (x @ weight.T + 0.5).relu())
        assert engine_calls(fast) == calls


def test_any_cut_or_changed_byte_is_refused_before_an_engine_sees_it(saved, monkeypatch):
    data = saved.read_bytes()
    monkeypatch.setattr(engines.Arrival, "engine", lambda *_: pytest.fail("an engine was made"))
    for place in (0, 5, 9, 12, 30, *range(100, len(data), 257), len(data) - 36, len(data) - 1):
        flipped = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        for damaged in (data[:place], flipped, data + data[: place + 1]):
            saved.write_bytes(damaged)
            with pytest.raises(SavedFileError, match=r"damaged|not a file from|format version"):
                blade_opt.load(saved)


def test_missing_foreign_and_newer_files_are_named(saved, tmp_path):
    torch.save({}, tmp_path / "weights.pt")
    saved.write_bytes(saved.read_bytes().replace(b"BLADEOPT\1", b"BLADEOPT\2"))
    for name, cause in (
        ("nothing", "No such file"),
        (".", "directory"),
        ("weights.pt", "not a file from blade_opt.save"),
        ("model.blade", "version 2.*upgrade"),
    ):
        with pytest.raises(SavedFileError, match=cause):
            blade_opt.load(tmp_path / name)


def replacing(old, new):
    def edit(manifest):
        assert old in json.dumps(manifest)
        return json.dumps(manifest).replace(old, new, 1)

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m["storages"][0][0].__setitem__(1, 1 << 50), "bytes that it does not hold"),
        (lambda m: m["storages"][0][0].__setitem__(1, 4), "larger than its data"),
        (replacing('"conditions": {"tuple": [', '"conditions": {"tuple": ["open(1)", '), "guard"),
        (replacing("operator.getitem", "builtins.print"), "not defined here"),
        (lambda m: m.__delitem__("machine"), "unexpected content"),
    ],
)
def test_sizes_and_names_are_checked_too(saved, edit, cause):
    edit_manifest(saved, edit)
    with pytest.raises(SavedFileError, match=cause):
        blade_opt.load(saved)


def test_a_full_disk_leaves_the_old_file_whole(saved, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, other = saved.read_bytes(), optimize(mlp(), batches())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SavedFileError, match="No space left"):
        blade_opt.save(other, saved)
    assert saved.read_bytes() == before
    assert not list(saved.parent.glob(".*"))


def test_only_a_regular_file_is_replaced(tmp_path):
    fast = optimize(mlp(), batches())
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", "."):
        with pytest.raises(SavedFileError, match="not a regular file"):
            blade_opt.save(fast, tmp_path / name)


def test_a_kill_leaves_the_old_file_whole(saved):
    before = saved.read_bytes()
    # Without the package's own import, which would load Torch.
    code = f"""
import os, pathlib, sys, types
sys.modules["blade_opt"] = types.ModuleType("blade_opt")
sys.modules["blade_opt"].__path__ = [{str(Path(archive.__file__).parents[1])!r}]
from blade_opt.saving.archive import Writer, replacing
with replacing(pathlib.Path(sys.argv[1])) as file:
    Writer(file).add(bytes(100_000))
    os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", code, saved], timeout=60)
    assert done.returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


@pytest.mark.parametrize("wanted", ["cuda:99", "meta", "gpu"])
def test_a_device_that_is_not_there_is_refused(saved, wanted):
    with pytest.raises(SavedFileError, match="device"):
        blade_opt.load(saved, device=wanted)


@pytest.mark.parametrize("on_miss", ["torch", "raise"])
def test_a_file_from_a_gpu_falls_back_on_the_cpu(tmp_path, on_miss):
    module, path = mlp(), tmp_path / "model.blade"
    blade_opt.save(optimize(module, batches(), on_miss=on_miss), path)
    edit_manifest(path, lambda manifest: json.dumps(manifest).replace('"cpu"', '"cuda:0"'))
    if on_miss == "raise":
        with pytest.raises(SavedFileError, match="on_miss is raise"):
            blade_opt.load(path, device="cpu")
        return
    with pytest.warns(UserWarning, match="fall back to Torch on cpu"):
        loaded = blade_opt.load(path, device="cpu")
    check(loaded, module, torch.randn(4, 8), engines=None)
    assert not report(loaded)["clusters"]
    assert {each["kind"] for each in report(loaded)["fallbacks"]} == {"no_backend"}


ON_GPU = [pytest.param("cuda", b, marks=pytest.mark.gpu) for b in ("tensorrt", "fused", "inductor")]


@pytest.mark.parametrize(("device", "backend"), [("cpu", "inductor"), *ON_GPU])
def test_another_processor_rebuilds_unless_told_to_refuse(tmp_path, monkeypatch, device, backend):
    module, path = mlp(), tmp_path / "model.blade"
    blade_opt.save(optimize(module, batches(device), device, backend=backend), path)
    here = files.describe_machine
    monkeypatch.setattr(files, "describe_machine", lambda d: {**here(d), "processor": "another"})
    with pytest.warns(UserWarning, match=f"{backend} engines were rebuilt.*another"):
        loaded = blade_opt.load(path)
    check(loaded, module, torch.randn(4, 8, device=device))
    edit_manifest(path, replacing('["on_miss", "torch"]', '["on_miss", "raise"]'))
    with pytest.raises(SavedFileError, match="would have to be rebuilt"):
        blade_opt.load(path)


@pytest.mark.gpu
@pytest.mark.parametrize("prepare", [lambda module: module, torchscript.script])
@pytest.mark.parametrize(("built_on", "device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_load_takes_another_kind_of_device(tmp_path, prepare, built_on, device):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).eval().to(built_on)
    fast = optimize(prepare(module), batches(built_on), built_on)
    with pytest.warns(UserWarning, match="fall back to Torch"):
        loaded = reloaded(fast, tmp_path, device=device)
    check(loaded, module.to(device), torch.randn(4, 8, device=device), engines=None)
