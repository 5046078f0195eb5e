"""The optimizers of bitsandbytes, torchao, schedulefree and transformers, saved and resumed."""

import sys

import pytest
import torch

import bucketred
from support import world
from support.checkpoints import on_first, shared_path
from support.engines import LOW_BIT
from support.frameworks import alone, assert_same_weights, launched, on_two_ranks
from support.resuming import Tensors, assert_resumes, assert_state_dicts_resume, train

pytestmark = [
    pytest.mark.skipif(not LOW_BIT.exists(), reason="make test-long installs these packages"),
    pytest.mark.filterwarnings("ignore:A sharded optimizer's state_dict"),
    pytest.mark.filterwarnings("ignore:Paged optimizers are not supported"),
]
LEGS = [(2, 2, None), (1, 3, torch.bfloat16), (2, 0, None), (2, 3, None), (1, 1, None)]


def class_of(path):
    """Torchao would compile its step for each shape."""
    if str(LOW_BIT) not in sys.path:
        sys.path.append(str(LOW_BIT))
    torch.compiler.set_stance("force_eager")
    module, _, name = path.rpartition(".")
    return getattr(__import__(module, fromlist=[name]), name)


@on_two_ranks
@pytest.mark.parametrize(
    ("path", "options", "mode"),
    [
        ("bitsandbytes.optim.AdamW8bit", {}, None),
        ("bitsandbytes.optim.PagedAdEMAMix8bit", {}, None),
        ("torchao.optim.AdamW8bit", {}, None),
        ("torchao.optim.AdamW4bit", {}, None),
        ("schedulefree.AdamWScheduleFree", {"warmup_steps": 3}, "train"),
        ("schedulefree.AdamWScheduleFree", {}, "eval"),
        ("transformers.Adafactor", {"relative_step": False, "beta1": 0.9}, None),
    ],
)
def test_it_matches_one_process_across_ranks_stages_and_types(path, options, mode):
    def make(module):
        return class_of(path)(module.parameters(), lr=0.01, **options)

    assert_resumes(make, LEGS, mode)
    assert_state_dicts_resume(make)


@on_two_ranks
@pytest.mark.parametrize(
    ("optim", "stages", "offloads"),
    [
        ("adamw_bnb_8bit", (3, 2), False),
        ("paged_lion_8bit", (0, 1), False),
        ("adamw_torch_8bit", (3, 2), False),
        ("schedule_free_adamw", (3, 1), False),
        ("adafactor", (2, 0), True),
    ],
)
def test_a_trainers_optimizer_trains_and_resumes_at_another_stage(optim, stages, offloads):
    """Every text is the same, so that no sum's order can move a value across a rounding."""
    class_of("bitsandbytes.optim.AdamW")
    import transformers

    transformers.utils.is_torchao_available.cache_clear()  # It may have looked before.
    from bucketred.integrations.transformers import Trainer
    from support import fine_tuning

    def run(kind, folder, checkpoint=None, **more):
        saves = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
        more |= {"optim": optim, "max_grad_norm": 0, "save_steps": 2, **saves}
        args = fine_tuning.arguments(folder, batch=1, **more)
        texts = fine_tuning.texts(1) * 16
        model = transformers.LlamaForCausalLM.from_pretrained(base)  # Sharded, at stage 3.
        trainer = kind(model, args, train_dataset=texts, eval_dataset=texts[:2])
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.model

    with shared_path() as base:
        with alone() as folder:
            on_first(lambda: fine_tuning.pretrained().save_pretrained(base))
            expected = run(transformers.Trainer, folder)
        with launched() as folder:
            for stage, saved in zip(stages, (None, f"{folder}/checkpoint-2"), strict=True):
                settings = fine_tuning.config(stage)
                if offloads and stage:
                    settings["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
                try:
                    model = run(Trainer, folder, saved, deepspeed=settings)
                finally:
                    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
                assert_same_weights(model, expected, 2e-6)
                world.gather("saved")


@on_two_ranks
def test_schedule_free_switches_the_masters_at_stage_0():
    def make(module):
        return class_of("schedulefree.AdamWScheduleFree")(module.parameters(), lr=0.1)

    train(plain := Tensors(), expected := make(plain), range(3))
    expected.eval()
    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "gradient_clipping": 0}
    own = make(module := Tensors())
    engine = bucketred.initialize(model=module, optimizer=own, config=config)[0]
    for step in range(3):
        engine.optimizer.train()
        engine.backward(engine(step, world.rank(), 2))
        engine.step()
        own.eval()
    torch.testing.assert_close(module.state_dict(), plain.bfloat16().state_dict())
