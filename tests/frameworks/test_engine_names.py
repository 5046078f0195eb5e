"""The engine's lesser methods and `deepspeed.checkpointing`, against plain torch."""

import contextlib
import weakref

import pytest
import torch

import bucketred
from bucketred.integrations.deepspeed.package import checkpointing, memory, names
from support import world
from support.engines import STAGES, Dials, Net, batch, config, dials_config, run_steps

on_two = pytest.mark.ranks(2, least=2)


@on_two
@pytest.mark.parametrize("stage", STAGES)
def test_each_step_takes_the_mean_of_as_many_micro_batches_as_were_last_set(stage):
    module = Dials().to(world.device())
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    settings = dials_config(stage, 2, zero_allow_untested_optimizer=True)
    engine = bucketred.initialize(model=module, optimizer=optimizer, config=settings)[0]
    expected = []
    for count in (2, 3, 1, 4):
        engine.set_train_batch_size(count * world.size())
        assert engine.get_batch_info() == (count * world.size(), 1, count)
        for number in range(count):
            loss = engine(len(expected))
            loss.backward() if number == 1 else engine.backward(loss)
            engine.step()
            expected.append(-1 / count)
            assert engine.was_step_applied() == (number == count - 1)
    found = bucketred.full_state_dict(engine)["inner.weight"][0, : len(expected)]
    assert found.tolist() == pytest.approx(expected)
    assert engine.global_samples == len(expected) * world.size()

    with pytest.raises(ValueError, match=f"a multiple of {world.size()}"):
        engine.set_train_batch_size(world.size() + 1)
    engine.backward(engine(0))
    engine.step()
    with pytest.raises(bucketred.Error, match="after the step"):
        engine.set_train_batch_size(world.size())


@on_two
@pytest.mark.parametrize("stage", [2, 3])
def test_compile_hands_the_module_to_the_given_back_end_once(stage):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled, plain = (
        bucketred.initialize(model=Net().to(world.device()), config=config(stage))[0]
        for _ in range(2)
    )
    compiled.compile(backend=backend, compile_kwargs={"dynamic": False})
    compiled.compile(backend=pytest.fail)
    for engine in (compiled, plain):
        run_steps(engine, 2)
    assert graphs and compiled.is_compiled and not plain.is_compiled
    torch.testing.assert_close(*map(bucketred.full_state_dict, (compiled, plain)))


@on_two
@pytest.mark.parametrize("stage", [2, 3])
def test_the_modules_state_goes_out_under_each_name_and_comes_back(stage):
    module, other = Net().to(world.device()), Net(1).state_dict()
    module.first.requires_grad_(False)
    engine = bucketred.initialize(model=module, config=config(stage))[0]
    engine.load_module_state_dict({"module": other})
    trained = engine.module_state_dict(exclude_frozen_parameters=True)
    assert list(trained) == ["last.weight", "last.bias"]
    for method in (
        engine._consolidated_16bit_state_dict,
        engine._zero3_consolidated_16bit_state_dict,
    ):
        if (state := method()) is not None:
            torch.testing.assert_close(dict(state), dict(other))
        assert (state is None) == (world.rank() > 0)


@pytest.mark.ranks(2, least=2, transports=("auto", "card"))
@pytest.mark.parametrize("on_host", [False, True])
def test_a_checkpoint_recomputes_and_leaves_no_parameter_without_its_gradient(on_host):
    class Checkpointed(Net):
        def forward(self, x):
            hidden = checkpointing.checkpoint(self.first, x)  # Its input needs no gradient.
            y = checkpointing.checkpoint(lambda h: self.last(h.tanh()), hidden)
            difference = checkpointing.checkpoint(torch.sub, y, other=x.flip(-1))
            return checkpointing.non_reentrant_checkpoint(torch.square, difference).mean()

    settings = {"activation_checkpointing": {"cpu_checkpointing": on_host}}
    checkpointing.configure(None, deepspeed_config=settings, partition_activations=True)
    engines = [
        bucketred.initialize(model=kind().to(world.device()), config=config(3))[0]
        for kind in (Checkpointed, Net)
    ]
    calls = []
    engines[0].module.last.register_forward_hook(lambda *_: calls.append(None))
    for engine in engines:
        run_steps(engine, 1)
    assert checkpointing.is_configured() and len(calls) == 2 * 2
    torch.testing.assert_close(*map(bucketred.full_state_dict, engines))

    hidden = batch(0).requires_grad_() * 2
    kept, result = weakref.ref(hidden), checkpointing.checkpoint(torch.tanh, hidden)
    del hidden
    assert result.requires_grad and (kept() is None) == (on_host and result.is_cuda)
    with pytest.raises(bucketred.Error, match="lacks model parallelism"):
        checkpointing.configure(object())
    checkpointing.configure(None)


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("stage", STAGES)
def test_a_subclass_that_reduces_by_hand_trains_as_the_usual_loop(stage):
    class Engine(names.DeepSpeedEngine):
        def __init__(self, **options):
            super().__init__(None, **options)

    usual = bucketred.initialize(model=Net().to(world.device()), config=config(stage))[0]
    settings = names.DeepSpeedConfig(config(stage, gradient_clipping=0.5 if stage == 0 else 9))
    engine = Engine(model=Net().to(world.device()), config_class=settings)
    if stage:
        engine.optimizer.clip_grad = 0.5
        assert engine.optimizer.loss_scaler.cur_scale == 1
    for number in range(6):
        engine.enable_backward_allreduce = number > 1
        with engine.coalesce_grad_reduction() if number > 3 else contextlib.nullcontext():
            engine.backward(engine(batch(number)))
        if number == 1 and stage < 2:
            own = engine.module.last.bias.grad.clone()
        engine.allreduce_gradients()
        if number == 1 and stage == 0:
            torch.distributed.all_reduce(own)
            torch.testing.assert_close(engine.module.last.bias.grad, own / world.size())
        engine.step()
    run_steps(usual, 3)
    torch.testing.assert_close(*map(bucketred.full_state_dict, (engine, usual)))
    numbers = torch.cat(list(engine.deepspeed_io(range(12), 2, "eval")))
    assert numbers.tolist() == list(range(world.rank(), 12, world.size()))
    with pytest.raises(bucketred.Error, match="Call that yourself"):
        engine.load_checkpoint("run", custom_load_fn=print)


def test_the_estimate_of_memory_divides_what_the_stage_shards(capsys):
    module = torch.nn.Linear(2**15, 2**15, bias=False, device="meta")
    for estimate in (*memory.STAGE_2.values(), *memory.STAGE_3.values()):
        estimate(module, num_gpus_per_node=2, num_nodes=2)
    second, third = capsys.readouterr().out.splitlines()
    assert "keeps 5.50 GB" in second and "keeps 4.00 GB" in third
