"""The reader of DeepSpeed's files, against what `torch.save` was given."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bucketred
from bucketred._checkpoint.deepspeed import pickles
from bucketred._checkpoint.deepspeed.reader import DeepSpeedReader
from bucketred._util import serialize
from bucketred.integrations.deepspeed import client_state

both_formats = pytest.mark.parametrize("is_zip", [True, False])


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Settings:
    mode: Mode
    rate: torch.Tensor


class Options(dict):
    pass


class Ordered(collections.OrderedDict):
    pass


Point = collections.namedtuple("Point", "x y")


class Log:
    __module__ = "__main__"

    def __init__(self, file):
        self.file = file
        Path(file).touch()


class Table(dict):
    __init__ = Log.__init__


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@dataclasses.dataclass
class Touches:
    file: str

    def __post_init__(self):
        Path(self.file).touch()


class TouchesLater(dict):
    def __setstate__(self, state):
        Path(state["file"]).touch()


def reread(value, file, is_zip=True):
    torch.save(value, file, _use_new_zipfile_serialization=is_zip)
    unread = set()
    return pickles.revive(pickles.load(file), unread), unread


@both_formats
def test_tensors_come_back_in_any_range(tmp_path, is_zip):
    base = torch.arange(60.0)
    marked = base[7:19].bfloat16()
    marked.status = Calls(os.getpid, ())
    tensors = [base[5:], base.view(3, 4, 5).permute(2, 0, 1), base[3], base[:0], base > 9, marked]
    tensors += [torch.nn.Parameter(base[:1].expand(4)), base.to(torch.complex64)]
    tensors += [torch.arange(9).to(torch.uint16)]
    torch.save(tensors, tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    for stored, tensor in zip(pickles.load(tmp_path / "file"), tensors, strict=True):
        torch.testing.assert_close(stored.whole(), tensor, rtol=0, atol=0)
        start, stop = tensor.numel() // 3, tensor.numel() // 2
        assert stored.elements(start, stop).tolist() == tensor.flatten()[start:stop].tolist()


@both_formats
def test_data_comes_back_as_it_was(tmp_path, is_zip):
    plain = {
        "containers": [{1}, frozenset({2}), range(3), collections.deque([4], 2), b"\xff", 1j],
        "dicts": [collections.defaultdict(list, a=[1]), collections.Counter("aab"), Options(a=1)],
        "torch": [torch.float16, torch.device("cuda:1"), torch.Size([2]), np.float32(0.5)],
        "more": [Ordered(b=1, a=2), Point(1, 2), datetime.datetime(2020, 1, 2), torch.nn.GELU],
        "objects": [Settings(Mode.FAST, torch.ones(())), argparse.Namespace(to=Path("/a"))],
    }
    loop = []
    loop.append(loop)
    with serialize.allowing([argparse.Namespace]):
        (found, state, again), unread = reread(
            (plain, np.random.get_state(), loop), tmp_path / "file", is_zip
        )
    assert found == plain and repr(found) == repr(plain) and not unread and again[0] is again
    assert type(found["dicts"][2]) is Options
    assert reread(Calls(getattr, (Mode, "FAST")), tmp_path / "file", is_zip) == (Mode.FAST, set())
    assert np.array_equal(state[1], np.random.get_state()[1])


@both_formats
def test_no_code_is_run_and_nothing_is_imported(tmp_path, is_zip):
    marker, later = tmp_path / "marker", TouchesLater()
    later.file = str(marker)
    calls = [
        Calls(os.mkdir, (str(marker),)),
        Calls(open, (str(marker), "w")),
        Calls(exec, (f"open({str(marker)!r}, 'w')",)),
        Calls(Path.touch, (marker,)),
        Calls(Touches, (str(marker),)),
        Calls(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, (str(marker),), {})),
        later,
    ]
    found, unread = reread([*calls, marker.touch], tmp_path / "file", is_zip)
    assert not marker.exists() and "builtins.exec" in unread
    for each in found:
        for use in (bool, len, lambda x: x(), lambda x: x.name, lambda x: x == 1):
            with pytest.raises(bucketred.Error, match="add_safe_globals"):
                use(each)

    torch.save(Calls(os.getpid, ()), tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    data = (tmp_path / "file").read_bytes().replace(b"posix\ngetpid", b"this\ngetpids")
    (tmp_path / "file").write_bytes(data)
    assert pickles.load(tmp_path / "file").name == "this.getpids" and "this" not in sys.modules


def test_a_client_state_of_ours_calls_no_constructor(tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Log", Log, raising=False)
    marker, layer = str(tmp_path / "marker"), torch.nn.Linear(2, 3)
    layer.bias.requires_grad = False
    recurrent = torch.nn.GRU(1, 1)
    recurrent._all_weights = collections.defaultdict(functools.partial(Log, marker))
    state = {
        "called as its state is set": recurrent,
        "calls": [Calls(kind, (marker,)) for kind in (Log, Table, Touches)],
        "filled": [Log(marker), Table(marker), Touches(marker)],
        "layer": layer,
        "optimizer": functools.partial(torch.optim.SGD, lr=0.5),
    }
    os.remove(marker)
    found = client_state.unpack(client_state.pack(state))
    assert not os.path.exists(marker)
    assert all(isinstance(each, pickles.Unread) for each in found["calls"])
    assert [each.file for each in found["filled"]] == [marker] * 3
    assert torch.equal(found["layer"](torch.ones(2)), layer(torch.ones(2)))
    (group,) = found["optimizer"](found["layer"].parameters()).param_groups
    kinds = [(type(p), p.requires_grad) for p in group["params"]]
    assert group["lr"] == 0.5 and kinds == [(torch.nn.Parameter, True), (torch.nn.Parameter, False)]


def test_an_object_in_the_client_state_does_not_stop_a_load(tmp_path):
    state = {"module": {}, "dp_world_size": 1, "epoch": 2, "odd": Calls(os.mkdir, ("marker",))}
    torch.save(state, tmp_path / "mp_rank_00_model_states.pt")
    with pytest.warns(UserWarning, match="client state holds a posix.mkdir"):
        client = DeepSpeedReader(tmp_path).value("extra")["client_state"]
    assert client["epoch"] == 2 and isinstance(client["odd"], pickles.Unread)


@both_formats
def test_a_file_that_is_cut_anywhere_is_damaged(tmp_path, is_zip):
    torch.save({"a": torch.ones(50)}, file := tmp_path / "f", _use_new_zipfile_serialization=is_zip)
    data = file.read_bytes()
    for length in range(0, len(data), 13):
        file.write_bytes(data[:length])
        with pytest.raises(bucketred.Error, match="truncated or corrupt"):
            pickles.load(file)
