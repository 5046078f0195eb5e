"""Configs as people write them. None of this needs ranks."""

import base64
import json
import warnings

import pytest
import torch

import bucketred
from bucketred.integrations.deepspeed import config as configs
from bucketred.integrations.deepspeed.config import Config
from bucketred.integrations.deepspeed.package.names import DeepSpeedCPUAdam, FusedAdam

PLAIN = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 0.5,
    "fp16": {"enabled": True, "loss_scale_window": 1000},
    "optimizer": {"type": "Adam", "params": {"lr": 0.0002, "betas": [0.9, 0.95]}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}
TEXT = json.dumps(PLAIN, indent=2)
HJSON = """# Für den großen Lauf.
train_micro_batch_size_per_gpu: 2  // Per card.
"gradient_accumulation_steps": 4.0,
gradient_clipping: 5e-1
/* Or bf16. */
fp16: {enabled: true, 'loss_scale_window': 1e3,},
optimizer: {
  type: Adam
  params: {lr: "2e-4", betas: [0.9, 0.95,]}
}
zero_optimization: {stage: "2", cpu_offload: True
}
"""


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        HJSON.encode(),
        HJSON.replace("\n", "\r\n").encode("utf-8-sig"),
        HJSON.encode("cp1252"),
    ],
    ids=["json", "bom and crlf", "utf-16", "hjson", "hjson with bom and crlf", "cp1252"],
)
def test_a_file_means_the_same_however_it_was_saved(data, tmp_path):
    (file := tmp_path / "ds.json").write_bytes(data)
    for source in (file, str(file)):
        assert Config(source).settings == PLAIN
    assert type(Config(file).get("gradient_accumulation_steps")) is int


def test_the_text_itself_is_read_and_a_dict_is_left_as_it_was():
    given = json.loads(TEXT)
    for source in (TEXT, base64.urlsafe_b64encode(TEXT.encode()).decode(), given):
        config = Config(source)
        assert config.settings == PLAIN
        assert (config.stage, config.dtype, config.offloads_optimizer) == (2, torch.float16, True)
        config.settings["optimizer"]["params"]["betas"].clear()
    assert given == PLAIN


def test_older_spellings_hold():
    zero = {"stage": 3, "stage3_gather_fp16_weights_on_model_save": 1, "cpu_offload_params": True}
    config = Config({"bfloat16": {"enabled": "true"}, "zero_optimization": zero})
    assert config.dtype == torch.bfloat16 and config.offloads_parameters
    assert config.get("zero_optimization.stage3_gather_16bit_weights_on_model_save") is True
    assert Config({"zero_optimization": True}).stage == 1
    assert Config({"train_batch_size": 2}).stage == 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 3, 4), (24, 3, 4)),
        ((24, 3, None), (24, 3, 4)),
        ((24, None, 4), (24, 3, 4)),
        (("auto", 3, 4), (24, 3, 4)),
        ((2.4e1, None, None), (24, 12, 1)),
        ((None, 3, None), (6, 3, 1)),
        ((25, 3, 4), r"25, which is not .* \(3\) x .* \(4\) x the number of ranks \(2\)"),
        ((7, None, None), "7, which is not"),
        ((None, None, 4), "has no batch size"),
        ((None, 3, "auto"), 'gradient_accumulation_steps = "auto", and only a Trainer'),
    ],
)
def test_two_batch_sizes_give_the_third(given, expected):
    config = Config(dict(zip(configs._BATCH_KEYS, given, strict=True)))
    if isinstance(expected, tuple):
        assert config.batch_sizes(2, trains=True) == expected
    else:
        with pytest.raises(bucketred.Error, match=expected):
            config.batch_sizes(2, trains=True)


def nested(path, value, base=PLAIN):
    key, _, rest = path.partition(".")
    return {**base, key: nested(rest, value, base.get(key, {})) if rest else value}


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("zero_optimization.offload_optimizer.device", "nvme", "lacks NVMe offload"),
        ("zero_optimization.offload_optimizer.ratio", 0.3, "lacks partial offloading"),
        ("zero_optimization.zero_quantized_gradients", True, "lacks quantised gradients"),
        ("fp16.fp16_master_weights_and_grads", True, "lacks 16-bit masters"),
        ("optimizer.params.bias_correction", False, "lacks Adam without bias correction"),
        ("tensor_parallel.autotp_size", 2, "lacks tensor parallelism"),
        ("gradient_allreduce_op", "sum", "lacks summed gradients"),
        ("amp", {"enabled": True}, "lacks Apex AMP"),
        ("compression_training", {"a": {"b": {"enabled": True}}}, "lacks DeepSpeed's compression"),
        ("zero_optimization.offload_optimzer", {}, "mean zero_optimization.offload_optimizer?"),
        ("optimizer.params.learning_rate", 0.1, "unknown"),
        ("optimizer.params.max_grad_norm", 1, "Use gradient_clipping"),
        ("zero_optimization.stage", 4, "a whole number from 0 to 3"),
        ("gradient_accumulation_steps", 1.5, "a whole number from 1 up"),
        ("gradient_accumulation_steps", True, "a whole number from 1 up"),
        ("gradient_clipping", "1,0", "a number that is not negative"),
        ("fp16.enabled", "True,", "true or false"),
        ("optimizer.params.betas", [0.9], "two numbers"),
        ("optimizer.type", "", "a name"),
        ("fp16", True, "Write it as"),
    ],
)
def test_what_is_lacking_or_wrong_is_an_error_that_names_the_key(path, value, words):
    with pytest.raises(bucketred.Error) as caught:
        Config(nested(path, value))
    assert f"has {path}" in str(caught.value) and words in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "both fp16 and bf16"),
        ('{"fp16": {}, "fp16": {}}', '"fp16" twice'),
        ('{"bf16": {}, "bfloat16": {}}', "two of its names"),
        ('{\n"fp16": {"enabled": true\n}', "is not JSON or Hjson at line 3"),
        ('{\n“zero_optimization”: {"stage": 3}}', "Use plain quotes"),
        ("[1, 2]", "no readable settings"),
        ("", "no readable settings"),
        (None, "does not exist"),
    ],
)
def test_a_file_that_cannot_be_understood_says_why(text, words, tmp_path):
    if text is not None:
        (tmp_path / "ds.json").write_text(text)
    with pytest.raises(bucketred.Error, match=words):
        Config(tmp_path / "ds.json")


def notices(source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Config(source).give_notice()
    return [str(each.message) for each in caught]


def test_misspelt_keys_and_monitors_get_one_notice_and_harmless_keys_none(monkeypatch):
    monkeypatch.setattr(configs, "_mentioned", set())
    assert not notices({**PLAIN, "amp": {"enabled": False, "opt_level": "O2"}})
    assert not notices({**PLAIN, "bf16": {"enabled": False, "bf16_optimizer_states": True}})
    source = {**PLAIN, "zero_optimization.stage3_prefetch_bucket_size": 9}
    for path, value in {
        "zero_optimization.reduce_bucket_size": 5e8,
        "zero_optimization.overlap_com": True,
        "zero_optimization.offload_param.device": "nvme",
        "optimizer.adam_w_mode": False,
        "gradient_acumulation_steps": 8,
        "stage": 3,
        "_comment": "mine",
        "wall_clock_breakdown": False,
        "tensorboard.enabled": True,
        "wandb.enabled": False,
        "frobnicate": 1,
    }.items():
        source = nested(path, value, source)
    (notice,) = notices(source)
    assert {line.strip() for line in notice.splitlines()[1:]} == {
        *(
            f"{key} is not a key of DeepSpeed's, and is ignored."
            + (f" Did you mean {meant}?" if meant else "")
            for key, meant in [
                ("zero_optimization.overlap_com", "zero_optimization.overlap_comm"),
                ("optimizer.adam_w_mode", "optimizer.params.adam_w_mode"),
                ("gradient_acumulation_steps", "gradient_accumulation_steps"),
                ("stage", "zero_optimization.stage"),
                ("frobnicate", ""),
            ]
        ),
        "tensorboard is enabled, and bucketred writes no such log.",
    }
    assert not notices(source)
    assert not notices({"train_batch_size": 1})


@pytest.mark.parametrize("word", ["AUTO", " auto ", "auto,"])
def test_another_spelling_of_auto_is_refused_with_the_right_one(word):
    with pytest.raises(bucketred.Error, match='Write exactly "auto", or true or false'):
        Config(nested("fp16.enabled", word))


@pytest.mark.parametrize("kind", ["Linear", "linear,"])
def test_a_warmup_type_that_deepspeed_takes_for_log_gets_a_notice(kind):
    scheduler = {"type": "WarmupLR", "params": {"warmup_type": kind}}
    with pytest.warns(UserWarning, match=f"warmup_type is '{kind}', which counts as \"log\""):
        Config({**PLAIN, "scheduler": scheduler}).give_notice()


@pytest.mark.parametrize(
    ("kind", "middle", "last"),
    [
        (FusedAdam, (False, 0.25, True), "set_grad_none"),
        (DeepSpeedCPUAdam, (0.25, True, False), "fp32_optimizer_states"),
    ],
)
def test_deepspeeds_adams_take_its_positional_arguments_and_no_others(kind, middle, last):
    given = ([torch.nn.Parameter(torch.ones(2))], 0.5, True, (0.1, 0.2), 1e-3, *middle)
    expected = {"lr": 0.5, "betas": (0.1, 0.2), "eps": 1e-3, "weight_decay": 0.25, "amsgrad": True}
    optimizer = kind(*given, True)
    assert type(optimizer) is torch.optim.Adam and expected.items() <= optimizer.defaults.items()
    assert type(kind(given[0])) is torch.optim.AdamW
    with pytest.warns(UserWarning, match=f"{last}=False .* has no effect"):
        kind(*given, False)
    with pytest.raises(TypeError, match=f"Too many arguments.*{last}"):
        kind(*given, True, True)
    with pytest.raises(TypeError, match="multiple values .* 'lr'"):
        kind(*given, lr=0.1)
