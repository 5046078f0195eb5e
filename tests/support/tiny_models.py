"""A pretrained language model for real trainers, made on the spot, and the way back from files."""

import sys

import tokenizers
import torch
import transformers

WORDS = [f"w{number}" for number in range(310)]
_SPECIAL = {"pad_token": "<pad>", "eos_token": "<end>", "bos_token": "<s>", "unk_token": "<unk>"}
_CHAT = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    """Each of `WORDS` is a token. It has a chat template."""
    names = [*_SPECIAL.values(), "system", "user", "assistant", *WORDS]
    vocabulary = {name: number for number, name in enumerate(names)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        chat_template=_CHAT,
        model_input_names=["input_ids", "attention_mask"],
        **_SPECIAL,
    )


def sentence(seed, length):
    picks = torch.randint(len(WORDS), [length], generator=torch.Generator().manual_seed(seed))
    return " ".join(WORDS[pick] for pick in picks)


def save_language_model(folder, seed=0, kind="AutoModelForCausalLM", **options):
    """Saves a Llama with its tokenizer, and returns its weights.

    Stage 3 shards its embeddings, its head and its feed-forward weights, and keeps the rest whole.
    """
    words = tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 320, "num_attention_heads": 2}
    ids = {f"{name}_id": getattr(words, f"{name}_id") for name in list(_SPECIAL)[:3]}
    config = transformers.LlamaConfig(
        **{"vocab_size": len(words), "num_hidden_layers": 1, **sizes, **ids, **options}
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = getattr(transformers, kind).from_config(config)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model.state_dict()


def load_without_bucketred(folder, kind="AutoModelForCausalLM"):
    """The weights in a saved folder, which must lack none. A job for a launcher with no patch."""
    model, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert "bucketred" not in sys.modules
    return dict(model.state_dict())
