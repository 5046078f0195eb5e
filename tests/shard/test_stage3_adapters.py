"""PEFT's merges at stage 3, against those of a copy that is not sharded, and fused losses."""

import copy
import warnings
from unittest import mock

import pytest
import torch

import bucketred
from bucketred._shard.unshard import compare
from bucketred.integrations.deepspeed.package import zero
from support import world
from support.stage3 import llama, shard, sharded_names, tokens

pytestmark = [pytest.mark.ranks(2), pytest.mark.also_on_card]


def adapted(**options):
    """The wrapper, its module after a step, and a copy of that."""
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "up_proj"], **options)
    module = peft.get_peft_model(llama(tie_word_embeddings=True), lora).to(world.device())
    trained = [p for p in module.parameters() if p.requires_grad]
    model, optimizer = shard(module, torch.optim.SGD(trained, 0.1))
    model(tokens()).logits.square().mean().backward()
    optimizer.step()
    return model, module, copy.deepcopy(module)


def assert_same(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), check_device=False)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"trainable_token_indices": [3, 4]}])
def test_a_merge_writes_to_the_slices(options):
    _, module, expected = adapted(**options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="bucketred")
        for call in ("merge_adapter", "unmerge_adapter"):
            getattr(module, call)(), getattr(expected, call)()
            assert_same(module, expected)
        merged, expected = module.merge_and_unload(), expected.merge_and_unload()
    assert_same(merged, expected)
    assert merged.config.tie_word_embeddings
    assert "model.layers.1.mlp.up_proj.weight" in sharded_names(merged)
    text = tokens()
    torch.testing.assert_close(merged(text).logits, expected(text).logits)


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("modifier_rank", [None, 0])
def test_a_merge_inside_gathered_parameters_lasts(modifier_rank, is_alone):
    model, module, expected = adapted()
    merges = world.rank() == 0 or not is_alone
    with zero.GatheredParameters(module.parameters(), modifier_rank):
        merged = module.merge_and_unload() if merges else None
    with model.serving():
        if merges:
            assert_same(merged, expected.merge_and_unload())
            assert "model.layers.1.mlp.down_proj.weight" in sharded_names(merged)


def test_a_merge_that_keeps_its_adapters_is_still_refused_in_a_read():
    model, module, expected = adapted()
    with pytest.raises(bucketred.Error, match="was changed inside"), model.gathered():
        module.merge_adapter()
    assert_same(module, expected)


def test_a_loss_that_gathers_the_head_in_forward_and_backward_takes_no_checksum():
    """That would wait for the card. A write there is still refused."""
    model, module, _ = adapted()
    head, writes = module.get_output_embeddings().weight, False

    def read(*_):
        with zero.GatheredParameters(head), torch.no_grad():
            assert head.data_ptr()
            if writes:
                head.add_(1)

    module.get_decoder().norm.register_forward_hook(read)
    with mock.patch.object(compare, "checksum", side_effect=AssertionError):
        logits = model(tokens()).logits
        logits.register_hook(read)
        logits.sum().backward()
    writes = True
    with pytest.raises(bucketred.Error, match="without a modifier_rank"):
        model(tokens())
