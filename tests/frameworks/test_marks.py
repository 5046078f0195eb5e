"""What scripts for stage 3 read from a parameter, and do with it, against plain torch."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
from bucketred.integrations.deepspeed.marks import ZeroParamStatus
from bucketred.integrations.deepspeed.package.zero import GatheredParameters, Init
from bucketred.integrations.deepspeed.parameter_offload import unwrap_model_for_generation
from support import world
from support.engines import Net, batch, config, run_steps

on_ranks = pytest.mark.ranks(2, least=2, transports=("auto", "card"))


def engine_of(module, stage=3, **more):
    return bucketred.initialize(model=module, config=config(stage, **more))[0]


def frozen(seed=0):
    return engine_of(Net(seed).to(world.device()), optimizer=None)


def status_of(parameter):
    return parameter.ds_status.name


def assert_has(engine, module):
    expected = {name: value.cpu() for name, value in module.state_dict().items()}
    torch.testing.assert_close(dict(bucketred.full_state_dict(engine)), expected)


@on_ranks
def test_every_parameter_is_marked_at_stage_3_and_no_other_is():
    with Init(config_dict_or_path=config(3)):
        module = Net()
    numbers = [p.ds_id for p in module.parameters()]
    module.late = nn.Linear(2, 3, device=world.device())
    assert not hasattr(module.late.weight, "ds_id")
    engine = engine_of(module)
    module.later = nn.Linear(2, 3, device=world.device())
    run_steps(engine, 1)
    everyones = [None] * world.size()
    dist.all_gather_object(everyones, [p.ds_id for p in module.parameters()])
    assert everyones[0] == everyones[1] and len(set(everyones[0])) == 8
    assert everyones[0][:4] == numbers
    for p in module.parameters():
        assert (p.ds_shape, p.ds_numel) == (p.shape, p.numel())
        assert p.ds_summary()["status"] == "NOT_AVAILABLE"
    assert module.first.bias.ds_persist and not module.first.weight.ds_persist

    assert b"ds_id" not in (pickled := pickle.dumps(module.first)) and b"bucketred" not in pickled
    sharded = bucketred.shard(Net().to(world.device()), stage=3)[0]
    for other in (copy.deepcopy(module), sharded, engine_of(module, 2)):
        assert not any(hasattr(p, "ds_id") or hasattr(p, "ds_tensor") for p in other.parameters())


@on_ranks
def test_a_parameter_is_available_while_it_is_gathered_or_its_module_runs():
    engine, seen = frozen(), []
    first, last = engine.module.first, engine.module.last
    first.register_forward_hook(
        lambda *_: seen.extend(map(status_of, (first.weight, first.bias, last.bias)))
    )
    engine(batch(0))
    assert seen == ["AVAILABLE", "AVAILABLE", "NOT_AVAILABLE"]
    with GatheredParameters(first.parameters()):
        with GatheredParameters(first.bias):
            pass
        found = [p.ds_status is ZeroParamStatus.AVAILABLE for p in engine.parameters()]
        assert found == [True, True, False, False]
    assert set(map(status_of, engine.parameters())) == {"NOT_AVAILABLE"}


@on_ranks
def test_rank_0s_write_to_what_is_marked_and_not_available_reaches_every_rank():
    engine, other = engine_of(Net().to(world.device())), Net(1).to(world.device())
    run_steps(engine, 1)
    for p, value in zip(engine.parameters(), other.parameters(), strict=True):
        wanted = [p] if hasattr(p, "ds_id") and status_of(p) == "NOT_AVAILABLE" else []
        with GatheredParameters(wanted, modifier_rank=0, enabled=bool(wanted)):
            if world.rank() == 0:
                p.data.copy_(value)
    torch.testing.assert_close(engine(batch(0)), other(batch(0)))


@pytest.mark.ranks(3, least=2, transports=("auto", "card"))
def test_an_average_of_weights_may_be_kept_in_each_ranks_partitions():
    policy, average = frozen(0), frozen(1)
    plain, expected = Net(0), Net(1)
    for mean, p in zip(average.parameters(), policy.parameters(), strict=True):
        mean.ds_tensor.data.mul_(0.75).add_(p.ds_tensor, alpha=0.25)
    torch._foreach_mul_([p.ds_tensor for p in average.parameters()], 2)
    for mean, p in zip(expected.parameters(), plain.parameters(), strict=True):
        mean.data.lerp_(p.data, 0.25).mul_(2)
    bias = average.module.last.bias
    bias.ds_tensor = bias.ds_tensor + 1
    bias.ds_tensor *= 3
    expected.last.bias.data.add_(1).mul_(3)
    bias.ds_tensor[:1].fill_(world.rank())
    expected.last.bias.data[:: bias.partition_numel()] = torch.arange(world.size())
    assert_has(average, expected)

    for p, whole in zip(average.parameters(), expected.parameters(), strict=True):
        parts = [torch.empty_like(p.ds_tensor) for _ in range(world.size())]
        dist.all_gather(parts, p.ds_tensor)
        padded = nn.functional.pad(whole.data.flatten(), (0, p.padding_size()))
        torch.testing.assert_close(torch.cat(parts).cpu(), padded)
    with pytest.raises(bucketred.MismatchError, match="ds_tensor"):
        (bias if world.rank() else average.module.first.bias).ds_tensor.zero_()


@pytest.mark.ranks(2, device="cuda")
def test_moving_each_partition_to_the_host_frees_the_card_until_they_are_moved_back():
    def move(device):  # As ms-swift does around generation.
        for p in engine.parameters():
            p.ds_tensor.data = p.ds_tensor.data.to(device, non_blocking=True)
        assert {p.ds_tensor.device for p in engine.parameters()} == {device}
        return torch.cuda.memory_allocated()

    engine, steady = (engine_of(Net().to(world.device())) for _ in range(2))
    run_steps(engine, 1), run_steps(steady, 2)
    first = engine.module.first.weight
    part, on_host = first.ds_tensor.cpu(), move(torch.device("cpu"))
    assert torch.equal(first.ds_tensor, part)
    assert (on_card := move(world.device())) - on_host >= 2 * part.nbytes
    assert (move(torch.device("cpu")), move(world.device())) == (on_host, on_card)
    run_steps(engine, 1)
    assert_has(engine, steady.module)


@on_ranks
def test_all_gather_lasts_until_partition_or_until_training_goes_on():
    engine, plain = (engine_of(Net().to(world.device()), stage) for stage in (3, 0))
    weight = engine.module.first.weight
    weight.all_gather(list(engine.parameters()))
    assert status_of(weight) == "AVAILABLE" and weight.data_ptr()
    for each in (engine, plain):
        each.module.first.weight.data.mul_(2)
    weight.partition(has_been_updated=True)
    assert status_of(weight) == "NOT_AVAILABLE"
    for each in (engine, plain):
        run_steps(each, 1)
        for number in range(2):
            each.backward(each(batch(number)))
            weight.all_gather()
            each.step()
        run_steps(each, 1)
    assert_has(engine, plain.module)
    weight.all_gather()
    weight.data.zero_()
    with pytest.raises(bucketred.Error, match="the change is dropped"):
        weight.partition()


@on_ranks
@pytest.mark.parametrize("trains", [True, False])
def test_one_rank_may_generate_for_longer_with_the_hooks_taken_off(trains):
    engine, plain = engine_of(Net().to(world.device())) if trains else frozen(), Net()
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    with unwrap_model_for_generation(engine):
        for p in (*offload.module.parameters(), *offload.module.ds_external_parameters()):
            p.ds_active_sub_modules.clear()
        assert offload.forward_hooks == offload.backward_hooks == []
        with torch.no_grad():
            for number in range(1 + 3 * world.rank()):
                found = engine.module(batch(number)).cpu()
                torch.testing.assert_close(found, plain(batch(number).cpu()))
        offload._register_deepspeed_module(offload.module)
    assert_has(engine, plain)
