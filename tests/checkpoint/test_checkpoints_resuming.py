"""What survives a load and a save, other numbers of ranks, and tags that are missing."""

import os
import random
import shutil
import signal
import tempfile
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import bucketred
from bucketred._checkpoint import folder
from bucketred._checkpoint.reader import Reader, _stored_rank
from support import world
from support.checkpoints import Awkward, Run, assert_same, last_ranks, on_first, shared_path


def _contents(path):
    return Reader(folder.read_manifest(path)).contents["optimizer"]


def _items(path):
    reader = Reader(folder.read_manifest(path))
    return {key: reader.value(key) for key in reader._index.keys}


def _engine(**settings):
    module = nn.Linear(2, 2).to(world.device())
    optimizer = torch.optim.AdamW(module.parameters())
    config = {"train_micro_batch_size_per_gpu": 1, **settings}
    return bucketred.initialize(model=module, optimizer=optimizer, config=config)[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("freezes", [False, True])
@pytest.mark.parametrize("stage, dtype", [(0, None), (1, torch.float16), (3, torch.bfloat16)])
def test_a_save_straight_after_a_load_stores_every_item_again(stage, dtype, freezes):
    def build():
        module = Awkward()
        module.conv.requires_grad_(not freezes)
        return module

    with shared_path() as path:
        options = {"initial_loss_scale": 64} if stage else {}
        Run(stage, dtype, **options).train(range(3)).save(path, world.rank())
        run = Run(stage, dtype, seed=1, build=build)
        run.save(again := path.with_name("again"), run.load(path))
        before, after = _items(path), _items(again)
    for items in (before, after):
        del items["contents"]["generators"]
        if freezes:  # Those of another set of trained parameters do not fit.
            del items["habits"]
    assert_same(after, before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_what_was_trained_without_state_is_never_omitted_also_after_a_load(stage):
    def build():
        module = Awkward()
        module.conv.requires_grad_(False)
        return module

    def sgd(module):
        return torch.optim.SGD(module.parameters(), lr=0.1)

    with shared_path() as path:
        run = Run(stage, optimizer=sgd).train([0])
        run.module.conv.requires_grad_(False)
        trained = bucketred.full_state_dict(run.train([1]).model)["conv.weight"]
        for seed in (1, 2):
            bucketred.save(path, run.model, omit_frozen=True)
            run = Run(stage, seed=seed, build=build, optimizer=sgd)
            bucketred.load(path, run.model)
            assert_same(bucketred.full_state_dict(run.model)["conv.weight"], trained)
        assert _items(path)["contents"]["omitted"] == ["frozen.weight", "frozen.bias"]


@pytest.mark.ranks(2)
def test_a_schedule_passes_through_an_engine_that_has_none_until_that_one_steps():
    def train(engine):
        engine.backward(engine(torch.ones(2, device=world.device())).sum())
        engine.step()

    scheduler = {"type": "WarmupLR", "params": {"warmup_num_steps": 10}}
    first, between, last = _engine(scheduler=scheduler), _engine(), _engine(scheduler=scheduler)
    train(first), train(first)
    with shared_path() as root:
        first.save_checkpoint(root)
        between.load_checkpoint(root)
        between.save_checkpoint(root)
        last.load_checkpoint(root)
        assert last.lr_scheduler.state_dict() == first.lr_scheduler.state_dict()
        train(between)
        between.save_checkpoint(root)
        with pytest.raises(bucketred.Error, match="without a scheduler.*load_lr_scheduler_states"):
            last.load_checkpoint(root)
        assert_same(last.module.state_dict(), first.module.state_dict())
        last.load_checkpoint(root, load_lr_scheduler_states=False)
    assert last.global_steps == 3


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("key", ["rows", "mu"])
def test_state_of_another_shape_is_not_sharded_even_under_the_name_of_a_counter(key):
    def build(stage):
        return Run(
            stage,
            build=lambda: nn.Linear(2, 2),
            optimizer=lambda m: torch.optim.SGD(m.parameters()),
        )

    plain, sharded = build(0), build(1)
    plain.optimizer.state[plain.module.weight][key] = torch.ones(3)
    with shared_path() as path:
        plain.save(path)
        with pytest.raises(bucketred.Error, match="state for weight is not elementwise"):
            sharded.load(path)


@pytest.mark.ranks(2)
def test_an_engines_scale_survives_conversions_that_do_not_use_it():
    def adamw(module):
        return torch.optim.AdamW(module.parameters())

    fp16 = {"enabled": True, "initial_scale_power": 9, "hysteresis": 3}
    engine = _engine(fp16=fp16, zero_optimization={"stage": 1})
    for factor in (1e9, 1e-3):
        engine.backward(engine(torch.ones(2, device=world.device()).half()).float().sum() * factor)
        engine.step()
    with shared_path() as root:
        engine.save_checkpoint(root, "tag")
        scale = _contents(path := root / "tag")["scaler"]
        assert (scale["scale"], scale["good_steps"], scale["hysteresis"]) == (512, 1, 2)
        for stage, dtype in [(2, None), (0, None), (3, torch.bfloat16), (1, torch.float16)]:
            run = Run(stage, dtype, build=lambda: nn.Linear(2, 2), optimizer=adamw)
            run.save(path, run.load(path))
            assert _contents(path)["scaler"] == scale, (stage, dtype)
        resumed = _engine(fp16={"enabled": True}, zero_optimization={"stage": 2})
        resumed.load_checkpoint(root)
    assert (resumed.optimizer.cur_scale, resumed.global_steps, resumed.skipped_steps) == (512, 2, 1)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:A sharded optimizer's state_dict")
def test_a_scale_from_a_state_dict_is_saved_before_any_loss_is_scaled():
    state = Run(1, initial_loss_scale=64).optimizer.state_dict()
    with shared_path() as path:
        run = Run(1)
        run.optimizer.load_state_dict(state)
        run.save(path)
        assert _contents(path)["scaler"]["scale"] == 64


@pytest.mark.ranks(2)
def test_an_optimizers_own_entries_pass_through_a_sharded_run():
    with shared_path() as path:
        plain = Run()
        plain.optimizer.state["count"] = 7
        plain.optimizer.register_state_dict_post_hook(lambda _, state: {**state, "mine": 8})
        plain.save(path)
        (sharded := Run(2)).load(path)
        sharded.save(path)
        last, seen = Run(), {}
        last.optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.update(state))
        last.load(path)
    assert (last.optimizer.state["count"], seen["mine"]) == (7, 8)


@pytest.mark.ranks(2, least=2)
def test_a_run_resumes_after_an_uneven_join():
    with shared_path() as path:
        run = Run()
        with run.model.join():
            run.train(range(2 * world.rank()))
        run.save(path)
        (resumed := Run(seed=1)).load(path)
    assert_same(resumed.state(), run.state())


@pytest.mark.ranks(3, exact=True)
def test_weights_that_differ_on_purpose_come_back_to_each_rank_or_as_rank_0s_to_all():
    with shared_path() as path:
        run = Run().train([0])
        with torch.no_grad():
            run.module.first.weight[2, 3] += world.rank()
            run.module.conv.weight[1, 1] -= world.rank()
        first = world.gather(run.save(path).state())[0]
        (resumed := Run(seed=1)).load(path)
        assert_same(resumed.state(), run.state())
        (sharded := Run(1, seed=1)).load(path)
        assert_same(sharded.module.state_dict(), first[0])
        if group := last_ranks(2):
            (fewer := Run(seed=1, process_group=group)).load(path)
            assert_same(fewer.state(), first)


@pytest.mark.ranks(2, exact=True)
@pytest.mark.parametrize("size", [8, 100_000])
def test_replicas_whose_gaps_add_up_to_nothing_are_told_apart(size):
    module = nn.ParameterList([torch.ones(size, dtype=torch.bfloat16, device=world.device())])
    model = bucketred.DDP(module)
    module[0].data[world.rank()] += 1
    own = module[0].tolist()
    with shared_path() as path:
        bucketred.save(path, model)
        bucketred.load(path, model)
    assert module[0].tolist() == own


def _seed(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _states():
    return {
        "torch": torch.get_rng_state(),
        "python": [random.getstate()],
        "numpy": (np.random.get_state(),),
        "shuffle": torch.Generator().manual_seed(5).get_state(),
        "generator": np.random.default_rng(world.rank()).bit_generator.state,
    }


def _draws(states):
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"][0])
    np.random.set_state(states["numpy"][0])
    generator = np.random.default_rng()
    generator.bit_generator.state = states["generator"]
    shuffle = torch.rand(1, generator=torch.Generator().set_state(states["shuffle"])).item()
    return torch.rand(1).item(), random.random(), np.random.rand(), generator.random(), shuffle


@pytest.mark.ranks(3, exact=True)
@pytest.mark.parametrize("before, seeds_each", [(2, True), (1, True), (1, False)])
def test_new_ranks_get_streams_of_their_own_and_share_those_that_were_shared(before, seeds_each):
    with shared_path() as path:
        saved = None
        if group := last_ranks(before):
            run = Run(process_group=group)
            _seed(100 + group.rank())
            run.save(path, {"step": 7, "states": _states()})
            saved = _draws(_states())
        saved = world.gather(saved)[-before:]
        run = Run()
        _seed(world.rank() if seeds_each else 0)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            extra = run.load(path)
        draws = world.gather(_draws(extra["states"]))
    is_told = any("will draw the same numbers" in str(each.message) for each in told)
    assert is_told == (before == 1 and world.rank() > 0)
    assert extra["step"] == 7 and draws[:before] == saved
    defaults, generators = (3 if seeds_each else 1), (3 if before > 1 else 1)
    distinct = [len(set(column)) for column in zip(*draws, strict=True)]
    assert distinct == [defaults, defaults, defaults, generators, 1]


@pytest.mark.parametrize(
    "saved, now, places",
    [
        ([0, 2], [0, 1, 2], [0, None, 1]),
        ([0, 1, 2], [1, 2], [1, 2]),
        ([1, 3], [0, 1], [1, 0]),
        ([0, 3], [0, 1, 2], [0, 1, None]),
    ],
)
def test_after_a_lost_rank_each_gets_its_own_items_and_no_two_get_the_same(saved, now, places):
    contents = {"ranks": len(saved), "members": saved}
    assert [_stored_rank(contents, now, member) for member in now] == places


@pytest.mark.ranks(3, exact=True, transports=("auto",), dying=(1,))
def test_survivors_get_the_extra_that_they_saved_before_the_loss():
    path = on_first(lambda: tempfile.mkdtemp(prefix="bucketred-"))
    run = Run(min_ranks=2).save(path, world.rank())
    if world.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    assert run.train([0]).load(path) == world.rank() and run.model.ranks == [0, 2]
    if world.rank() == 0:
        shutil.rmtree(path)


@pytest.mark.ranks(2)
def test_a_tag_that_is_named_and_missing_is_an_error_on_all_ranks():
    def assert_missing(*arguments, match):
        with pytest.raises(bucketred.Error, match=match) as caught:
            engine.load_checkpoint(*arguments)
        assert isinstance(caught.value, FileNotFoundError)

    engine = _engine()
    with shared_path() as root:
        with pytest.warns(UserWarning, match="latest does not exist"):
            assert engine.load_checkpoint(root) == (None, None)
        assert_missing(root, "best", match="no checkpoint 'best'")
        engine.save_checkpoint(root, "last")
        assert_missing(root, "best", match="no checkpoint 'best'")
        with pytest.raises(bucketred.Error, match="is one checkpoint.*the tag 'last'"):
            engine.load_checkpoint(root / "last")
        on_first(lambda: shutil.rmtree(root / "last"))
        assert_missing(root, match="no checkpoint 'last'.*latest names it")
        on_first(lambda: (root / "latest").write_text(""))
        with pytest.raises(bucketred.Error, match="latest is not the name of a folder"):
            engine.load_checkpoint(root)
