"""The Trainer of transformers on two ranks, against its own class in one process."""

import pytest
import torch
from torch import nn

import bucketred
from support import world
from support.frameworks import (
    MAX_NORM,
    Awkward,
    alone,
    assert_same_weights,
    assert_trained_as,
    launched,
    logged,
    on_two_ranks,
    on_two_ranks_and_cards,
    samples,
    training_arguments,
)

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from bucketred.integrations.transformers import Seq2SeqTrainer, Trainer  # noqa: E402

STEPS = 6  # A pass over the samples takes 4.


def arguments(folder, batch, kind=transformers.TrainingArguments, **options):
    options = {"max_steps": STEPS, "max_grad_norm": MAX_NORM, **options}
    return training_arguments(kind, folder, batch, **options)


def make(kind, folder, batch=2, model=None, **options):
    return kind(
        model=model or Awkward(),
        args=arguments(folder, batch, **options),
        train_dataset=samples(),
        eval_dataset=samples(12),
    )


def one_process(kind=transformers.Trainer, **options):
    with alone() as folder:
        trainer = make(kind, folder, batch=4, **options)
        trainer.train()
    return trainer


@on_two_ranks_and_cards
def test_it_accumulates_clips_evaluates_saves_and_resumes_as_one_process():
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    reference = one_process(**options)
    with launched() as folder:
        trainer = make(Trainer, folder, **options)
        trainer.train()
        assert_trained_as(trainer.model, reference.model)
        assert trainer.model_wrapped.stats()["rounds"] == STEPS
        assert min(logged(trainer, "grad_norm")) > MAX_NORM
        for key in ("grad_norm", "loss", "eval_loss"):
            assert logged(trainer, key) == pytest.approx(logged(reference, key), abs=2e-4)
        assert len(logged(trainer, "eval_loss")) == 2

        resumed = make(Trainer, folder, model=Awkward(seed=1), **options)
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-3")
        assert resumed.model_wrapped.stats()["rounds"] == STEPS - 3
        assert_trained_as(resumed.model, reference.model)


@on_two_ranks
def test_stock_ddp_cannot_train_that_model():
    """On a group of its own, because a failed stock reducer leaves collectives behind."""
    groups = [torch.distributed.new_group([rank]) for rank in range(world.size())]
    model = nn.parallel.DistributedDataParallel(
        Awkward(), process_group=groups[world.rank()], find_unused_parameters=True
    )
    with pytest.raises(RuntimeError, match="ready only once"):
        model(**torch.utils.data.default_collate(samples(4)))["loss"].backward()


class CallsItsModel(transformers.Trainer):
    """Goes around the wrapper, which stock DDP then silently does not reduce."""

    def __init__(self, *, args, **others):
        super().__init__(args=args, **others)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.model(**inputs)["loss"]


@on_two_ranks_and_cards
def test_a_subclass_that_calls_self_model_is_reduced_once_a_step():
    class Converted(Trainer, CallsItsModel):
        pass

    reference = one_process(CallsItsModel)
    with launched() as folder:
        trainer = make(Converted, folder)
        trainer.train()
    assert_trained_as(trainer.model, reference.model)
    assert trainer.model_wrapped.stats()["rounds"] == STEPS


@on_two_ranks
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_evaluating_before_training_does_not_leave_the_ranks_apart(compiled):
    reference = one_process()
    options = {"torch_compile_backend": "eager"} if compiled else {}
    # The layers of wrapping are what matters here, and tracing this model is slow.
    with launched() as folder, torch.compiler.set_stance("force_eager"):
        trainer = make(Trainer, folder, **options)
        trainer.evaluate()
        trainer.train()
        assert hasattr(trainer.model_wrapped, "_orig_mod") == compiled
    assert_trained_as(trainer.model, reference.model)


@on_two_ranks_and_cards
def test_training_twice_goes_on_with_the_same_wrapper():
    with alone() as folder:
        reference = make(transformers.Trainer, folder, batch=4)
        reference.train()
        reference.train()
    with launched() as folder:
        trainer = make(Trainer, folder)
        trainer.train()
        trainer.train()
    assert_trained_as(trainer.model, reference.model)
    assert trainer.model_wrapped.stats()["rounds"] == 2 * STEPS


@on_two_ranks
def test_a_trainer_goes_on_after_another_has_trained_its_model():
    def take_turns(kind, folder, batch):
        first = make(kind, folder, batch, max_steps=2)
        first.train()
        make(kind, folder, batch, model=first.model, max_steps=2).train()
        first.train()
        return first

    with alone() as folder:
        reference = take_turns(transformers.Trainer, folder, 4)
    with launched() as folder:
        trainer = take_turns(Trainer, folder, 2)
    assert_trained_as(trainer.model, reference.model)
    assert trainer.model_wrapped.stats()["rounds"] == 2


@on_two_ranks
def test_a_callback_may_unwrap_a_compiled_model():
    class Unwraps(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.accelerator.unwrap_model(trainer.model_wrapped)

    reference = one_process()
    with launched() as folder, torch.compiler.set_stance("force_eager"):
        trainer = make(Trainer, folder, torch_compile_backend="eager")
        trainer.add_callback(Unwraps())
        trainer.train()
    assert_trained_as(trainer.model, reference.model)


@on_two_ranks_and_cards
def test_seq2seq_accumulates_clips_evaluates_saves_and_resumes_as_one_process():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 16}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    tokens = torch.randint(2, 16, (32, 2, 4), generator=torch.Generator().manual_seed(0))
    pairs = [{"input_ids": source, "labels": target} for source, target in tokens]
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    options |= {"optim": "sgd", "learning_rate": 0.5, "average_tokens_across_devices": False}

    def run(kind, folder, batch, seed=0, resume=None):
        torch.manual_seed(seed)
        trainer = kind(
            model=transformers.T5ForConditionalGeneration(config),
            args=arguments(folder, batch, transformers.Seq2SeqTrainingArguments, **options),
            train_dataset=pairs,
            eval_dataset=pairs[:8],
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    with alone() as folder:
        reference = run(transformers.Seq2SeqTrainer, folder, 4)
    with launched() as folder:
        trainer = run(Seq2SeqTrainer, folder, 2)
        resumed = run(Seq2SeqTrainer, folder, 2, seed=1, resume=f"{folder}/checkpoint-3")
    assert min(logged(trainer, "grad_norm")) > MAX_NORM
    for key in ("grad_norm", "eval_loss"):
        assert logged(trainer, key) == pytest.approx(logged(reference, key), rel=1e-3)
    assert resumed.model_wrapped.stats()["rounds"] == STEPS - 3
    for each in (trainer, resumed):
        assert_same_weights(each.model, reference.model, tolerance=1e-5)


@on_two_ranks
def test_the_ddp_arguments_reach_the_wrapper():
    options = {"ddp_bucket_cap_mb": 3, "ddp_broadcast_buffers": False}
    with launched() as folder:
        trainer = make(Trainer, folder, max_steps=1, ddp_find_unused_parameters=True, **options)
        trainer.train()
        wrapper = trainer.model_wrapped
        assert trainer.accelerator.unwrap_model(wrapper) is trainer.model
    assert type(wrapper) is bucketred.DDP
    assert wrapper.bucket_bytes_cap == 3 * 2**20
    assert wrapper.find_unused_parameters and not wrapper.broadcast_buffers


@on_two_ranks
def test_a_stock_wrapper_that_a_subclass_builds_is_taken_over():
    class Wraps(Trainer):
        def _wrap_model(self, model, training=True, dataloader=None):
            return nn.parallel.DistributedDataParallel(model) if training else model

    reference = one_process()
    with launched() as folder:
        trainer = make(Wraps, folder)
        trainer.train()
    assert_trained_as(trainer.model, reference.model)


@on_two_ranks
def test_a_subclass_that_leaves_out_ddp_is_refused():
    class Hides(Trainer):
        def _wrap_model(self, model, training=True, dataloader=None):
            return nn.Sequential(model)

    with launched() as folder, pytest.raises(bucketred.Error, match="no DDP around it"):
        make(Hides, folder).train()


@on_two_ranks
@pytest.mark.parametrize("name", ["deepspeed", "fsdp"])
def test_fsdp_and_a_deepspeed_config_that_comes_too_late_are_refused(name):
    with launched() as folder:
        args = arguments(folder, 2)
        setattr(args, name, "set")  # For FSDP, the constructor would need a GPU.
        with pytest.raises(bucketred.Error, match=f"argument {name} is set"):
            Trainer(model=Awkward(), args=args)


def test_one_process_trains_as_with_the_stock_class():
    assert_same_weights(one_process(Trainer).model, one_process().model, tolerance=0)


def test_one_process_stays_compiled_after_an_evaluation():
    with alone() as folder, torch.compiler.set_stance("force_eager"):
        trainer = make(Trainer, folder, max_steps=1, torch_compile_backend="eager")
        trainer.evaluate()
        trainer.train()
    assert hasattr(trainer.model_wrapped, "_orig_mod")


# Pretrained models

T5, GPT2 = "google-t5/t5-small", "distilbert/distilgpt2"
WORDS = ["river", "garden", "window", "market", "forest", "bridge", "castle", "island"]
# It moves weights in proportion to gradients, so a wrong mean shows in full.
SGD = {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0, "max_grad_norm": 1, "max_steps": 3}


def download(name):
    """Before the ranks' deadline begins, and once for both of them."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        for file in ("config.json", "model.safetensors"):
            hub.hf_hub_download(name, file)
        transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.fixture
def t5():
    download(T5)


@pytest.fixture
def gpt2():
    pytest.importorskip("peft")
    download(GPT2)


def assert_fine_tuned_as(trainer, reference, start):
    losses = logged(trainer, "loss")
    assert losses[-1] < 0.9 * losses[0]
    assert losses == pytest.approx(logged(reference, "loss"), abs=1e-3)
    assert logged(trainer, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=1e-3)
    moved = assert_same_weights(trainer.model, start, tolerance=float("inf"))
    assert_same_weights(trainer.model, reference.model, tolerance=moved / 1000)
    sums = [parameter.double().sum().item() for parameter in trainer.model.parameters()]
    assert world.gather(sums) == [sums, sums]


@on_two_ranks
@pytest.mark.usefixtures("t5")
def test_t5_is_fine_tuned_and_generates_as_in_one_process():
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    pairs = [tokenizer(f"shout: {word}", text_target=f"the {word}!") for word in WORDS]

    def load():
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dropout_rate=0.0)

    def fine_tune(kind, folder, batch):
        options = SGD | {"predict_with_generate": True, "generation_max_length": 6}
        # T5 ignores the count of tokens, and the Trainer would still scale its loss by the ranks.
        options |= {"average_tokens_across_devices": False}
        trainer = kind(
            model=load(),
            args=arguments(folder, batch, transformers.Seq2SeqTrainingArguments, **options),
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
            train_dataset=pairs,
        )
        trainer.train()
        generated = trainer.predict(pairs[:4]).predictions.clip(min=0)
        return trainer, tokenizer.batch_decode(generated, skip_special_tokens=True)

    with alone() as folder:
        reference, expected = fine_tune(transformers.Seq2SeqTrainer, folder, 4)
    with launched() as folder:
        trainer, texts = fine_tune(Seq2SeqTrainer, folder, 2)
    assert_fine_tuned_as(trainer, reference, load())
    assert texts == expected and all(texts)


@on_two_ranks
@pytest.mark.usefixtures("gpt2")
def test_gpt2_with_lora_and_reentrant_checkpoints_is_called_twice_a_step_as_in_one_process():
    import peft

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    pairs = [
        {
            "chosen": tokenizer(f"The {word} was dreadful today")["input_ids"],
            "rejected": tokenizer(f"The {word} was lovely today")["input_ids"],
        }
        for word in WORDS
    ]

    def load():
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, **no_dropout)
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.enable_input_require_grads()
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True, lora_alpha=32))

    def fine_tune(base, folder, batch):
        class Prefers(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                chosen, rejected = (log_likelihood(model, inputs[key]) for key in pairs[0])
                return -nn.functional.logsigmoid(chosen - rejected).mean()

        args = arguments(folder, batch, remove_unused_columns=False, **SGD)
        trainer = Prefers(model=load(), args=args, train_dataset=pairs)
        trainer.train()
        return trainer

    def log_likelihood(model, tokens):
        logits = model(input_ids=tokens, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum((1, 2))

    with alone() as folder:
        reference = fine_tune(transformers.Trainer, folder, 4)
    with launched() as folder:
        trainer = fine_tune(Trainer, folder, 2)
    assert_fine_tuned_as(trainer, reference, load())
    assert trainer.model_wrapped.stats()["repeated_arrivals"] > 0
