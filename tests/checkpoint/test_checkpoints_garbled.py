"""Checkpoints whose checksums are right and whose metadata is wrong, or too large."""

import contextlib
import io
import json
import os
import pickle
import random
import tracemalloc
import zipfile

import pytest
import torch

import bucketred
from bucketred import export
from bucketred._checkpoint import folder, limits
from bucketred._checkpoint.reader import Reader
from support import world
from support.checkpoints import Run, assert_same, on_first, shared_path
from support.garbling import FORMAT_1, Copy, refusal_of
from support.models import Chain, train
from support.oracle import Twins

_WEIGHT = "model.a.weight"


@pytest.fixture
def copy(tmp_path):
    return Copy(FORMAT_1, tmp_path / "copy")


def test_a_garbled_checkpoint_is_read_or_refused_with_an_error_of_ours(copy):
    refusals = []
    for seed in range(int(os.environ.get("BUCKETRED_TEST_SEEDS", 4)) * 60):
        copy.restore()
        copy.garble(random.Random(seed))
        refusals.append(refusal_of(copy.root))
    assert None in refusals and len(set(refusals)) > 20


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2])
def test_all_ranks_load_a_garbled_checkpoint_or_all_refuse_it(stage):
    records, refused = ["contents", "habits", "optimizer.conv.weight"], 0
    with shared_path() as path:
        run = Run(stage).train([0]).save(path)
        copy = on_first(lambda: Copy(path, path.with_name("copy")))
        for seed in range(int(os.environ.get("BUCKETRED_TEST_SEEDS", 4)) * 4):
            on_first(lambda s=seed: (copy.restore(), copy.garble(random.Random(s), records)))
            before, refusal = bucketred.full_state_dict(run.model), None
            try:
                run.load(copy.root)
            except bucketred.Error as error:
                assert isinstance(error.__cause__, bucketred.Error | None), f"{seed}: {error}"
                assert_same(bucketred.full_state_dict(run.model), before)
                refusal, refused = str(error), refused + 1
            assert world.gather(refusal) == [refusal] * world.size()
        run.load(path)
        assert refused and run.train([1])


_BOMBS = {
    "a far place in the memo": b"\x80\x04Nr\xff\xff\xff\x7f.",
    "a long string": b"\x80\x04X\xff\xff\xff\xffab.",
    "long bytes": b"\x80\x05\x96" + (1 << 36).to_bytes(8, "little") + b".",
    "a deep key": b"\x80\x04})" + b"\x85" * 20_000 + b"Ns.",
    "a key that doubles": b"\x80\x04})\x94"
    + b"".join(b"h%c\x86\x94" % n for n in range(99))
    + b"Ns.",
    "a deep value": b"\x80\x04)" + b"\x85" * 20_000 + b".",
}


@pytest.mark.parametrize("bomb", _BOMBS)
def test_a_small_index_cannot_ask_for_much_memory_or_time(copy, bomb):
    copy.write(".metadata", _BOMBS[bomb])
    tracemalloc.start()
    try:
        assert "is not an index" in refusal_of(copy.root)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_deeply_nested_manifest_is_damaged(copy):
    copy.write("bucketred.json", b"[" * 100_000)
    assert "is truncated or corrupt" in refusal_of(copy.root)


@pytest.mark.parametrize(
    "edit, flaw",
    [
        (lambda entry: entry.chunks.clear(), "do not make up the tensor"),
        (lambda entry: entry.chunks.append(entry.chunks[0]), "do not make up the tensor"),
        (lambda entry: setattr(entry.chunks[0], "sizes", torch.Size([3, 2])), "not a run"),
        (lambda entry: setattr(entry, "size", torch.Size([1 << 30])), "larger than all files"),
        (lambda entry: setattr(entry.properties, "dtype", torch.int16), "that the index describes"),
    ],
)
def test_a_tensor_whose_entry_is_wrong_is_refused_and_not_made_up(copy, edit, flaw):
    with copy.index() as index:
        edit(index.state_dict_metadata[_WEIGHT])
    with pytest.raises(bucketred.Error, match=flaw):
        Reader(folder.read_manifest(copy.root)).value(_WEIGHT)


def test_a_compressed_item_is_not_unpacked(copy):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(None, 2))
    copy.put("extra", data=stream.getvalue())
    assert "has no extra where the index says" in refusal_of(copy.root)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2])
def test_optimizer_state_of_another_shape_than_its_parameter_is_refused(stage):
    def shrink():
        with Copy(path, path.with_name("copy")).index() as index:
            entry = index.state_dict_metadata["optimizer.conv.bias.exp_avg"]
            entry.size = entry.chunks[0].sizes = torch.Size([4])

    with shared_path() as path:
        Run().train([0]).save(path)
        on_first(shrink)
        with pytest.raises(bucketred.Error, match=r"no optimizer.conv.bias.exp_avg of shape \[5\]"):
            Run(stage).load(path.with_name("copy"))


@pytest.mark.ranks(2)
def test_state_that_the_optimizer_refuses_changes_nothing():
    record = {"elementwise": ["exp_avg", "exp_avg_sq"], "rest": {}, "dtype": torch.float32}
    with shared_path() as path:
        run = Run().train([0]).save(path).train([1])
        on_first(lambda: Copy(path, path.with_name("copy")).put("optimizer.conv.bias", record))
        before = run.state()
        with pytest.raises(bucketred.Error, match="AdamW refuses .*step"):
            run.load(path.with_name("copy"))
        assert_same(run.state(), before)


@pytest.mark.ranks(2, least=2)
def test_habits_that_would_give_the_ranks_different_plans_are_left_unused():
    twins = Twins(Chain(4), bucket_cap_mb=0.001)
    twins.steps(2, train)
    reducer, plans = twins.model._reducer, twins.model.stats()["plans"]
    habits = reducer.habits()
    if world.is_last():
        habits[habits[1] + 5] = 2  # The first parameter is outside the plan.
    reducer.resume(habits)
    assert twins.model.stats()["plans"] == plans
    twins.steps(2, train)


def test_a_manifest_may_be_as_large_as_its_limit_and_no_larger(copy):
    copy.write("bucketred.json", copy.read("bucketred.json").ljust(limits.MANIFEST_BYTES))
    assert refusal_of(copy.root) is None
    os.truncate(copy.files["bucketred.json"], limits.MANIFEST_BYTES + 1)
    assert "where the limit is 16777216" in refusal_of(copy.root)


def test_an_index_beyond_its_limit_is_refused_unread(copy):
    fields = json.loads(copy.read("bucketred.json"))
    for more, flaw in enumerate(["is truncated", "where the limit is 4294967296"]):
        fields["files"][".metadata"]["bytes"] = limits.INDEX_BYTES + more
        copy.write("bucketred.json", json.dumps(fields).encode())
        assert flaw in refusal_of(copy.root)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("limit", ["INDEX_BYTES", "MANIFEST_BYTES"])
def test_a_save_that_could_not_be_loaded_is_refused_and_the_last_one_stays(limit):
    with shared_path() as path, pytest.MonkeyPatch.context() as patch:
        small = bucketred.DDP(torch.nn.Linear(1, 1).to(world.device()))
        bucketred.save(path, small, extra=1)
        patch.setattr(limits, limit, 100)
        with pytest.raises(bucketred.Error, match="too many slices to be loaded again"):
            bucketred.save(path, small, extra=2)
        patch.undo()
        assert bucketred.load(path, small) == 1


@pytest.mark.parametrize(
    "shape, limit",
    [
        ([0] + [1] * (limits.DIMENSIONS - 1), None),
        ([0] + [1] * limits.DIMENSIONS, "1024 dimensions"),
        ([0, limits.ELEMENTS], None),
        ([0, limits.ELEMENTS + 1], "72057594037927936 elements"),
    ],
    ids=["dimensions", "more dimensions", "elements", "more elements"],
)
def test_a_stored_tensor_may_be_as_large_as_the_limits_and_no_larger(copy, shape, limit):
    with copy.index() as index:
        entry = index.state_dict_metadata[_WEIGHT]
        entry.size, entry.chunks = torch.Size(shape), []
    with pytest.raises(bucketred.Error, match=limit) if limit else contextlib.nullcontext():
        assert list(Reader(folder.read_manifest(copy.root)).form(_WEIGHT).shape) == shape


def test_the_latest_tag_is_text_within_its_limit(copy, capsys):
    root, name = copy.root.parent, b"copy".ljust(limits.TAG_BYTES)
    for tag, flaw in [(name, ""), (name + b" ", "limit is 4096"), (b"\xff", "not"), (b"\0", "not")]:
        (root / "latest").write_bytes(tag)
        assert export.main([str(root), str(root / "out")]) == bool(flaw)
        assert not flaw or (flaw in (said := capsys.readouterr().err) and "damaged" in said)


@pytest.mark.ranks(2)
def test_an_index_of_safetensors_that_is_too_large_or_too_deep_is_refused():
    model = bucketred.DDP(torch.nn.Linear(1, 1).to(world.device()))
    with shared_path() as path, pytest.MonkeyPatch.context() as patch:
        file = path.with_suffix(".json")
        on_first(lambda: file.write_bytes(b"[" * 100_000))
        for limit, flaw in [(100_000, "is not an index"), (99_999, "which is the limit")]:
            patch.setattr(limits, "SAFETENSORS_INDEX_BYTES", limit)
            with pytest.raises(bucketred.Error, match=flaw):
                bucketred.load_safetensors(file, model)


@pytest.mark.ranks(2, least=2, transports=("auto", "c10d"))
def test_a_module_beyond_a_limit_on_one_rank_is_an_error_on_all():
    def wrap(length):
        weight = torch.zeros(2, device=world.device())
        return bucketred.DDP(torch.nn.ParameterDict({"w" * length: weight}))

    with pytest.raises(bucketred.Error, match=f"On rank {world.size() - 1}, .* 65536 bytes in the"):
        wrap(65536 + world.is_last())
    wrap(65536).reduce()
