"""A DeepSpeed config, in three steps: `read` parses it, `CheckedConfig` goes through its keys with
the schema, and `Config` says what they mean."""

import base64
import contextlib
import copy
import difflib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from bucketred._errors import Error
from bucketred.integrations.deepspeed import schema
from bucketred.integrations.deepspeed.schema import TUNING_ONLY, Schema, Unsupported

AUTO = "auto"
_OFFLOADS = {"offload_optimizer": 1, "offload_param": 3}  # Each with the stage that first reads it.
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")

_mentioned: set[str] = set()


class BadConfig(Error, ValueError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The DeepSpeed config {problem}")

    def __reduce__(self) -> Any:
        return Error, self.args


def read(source: Any) -> Mapping[str, Any]:
    """A mapping, a path, or the text itself, which DeepSpeed's launcher may pass in base64."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise BadConfig(f"is {source!r:.60}. Pass the path of a file, or a dict.")
    name = os.fspath(source)
    if not os.path.exists(path := os.path.expanduser(name)):
        texts = [name]
        with contextlib.suppress(ValueError):
            texts.append(base64.urlsafe_b64decode(name).decode())
        for text in texts:
            if text.lstrip().startswith("{"):
                return _parse(text, "text")
        raise BadConfig(f"{os.path.abspath(path)} does not exist. Check the path on every host.")
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise BadConfig(f"{name} cannot be read: {error.strerror}. Check the path.") from None
    # Only comments have more than ASCII, so what cannot be decoded does no harm.
    return _parse(data.decode(json.detect_encoding(data), errors="replace"), name)


def _parse(text: str, name: str) -> Mapping[str, Any]:
    import hjson

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if duplicate := next((key for key in keys if keys.count(key) > 1), None):
            raise BadConfig(f'{name} has "{duplicate}" twice in one section. Keep one of them.')
        return dict(pairs)

    try:
        config = hjson.loads(text, object_pairs_hook=without_duplicates)
    except hjson.HjsonDecodeError as error:
        reason = error.msg.splitlines()[0]
        raise BadConfig(
            f"{name} is not JSON or Hjson at line {error.lineno}, column {error.colno}: {reason}."
        ) from None
    except (IndexError, OverflowError):  # A comment that never ends, or a number such as 1e999.
        config = None
    if not isinstance(config, dict) or not config:
        raise BadConfig(f'{name} has no readable settings. Write them as {{"key": value, ...}}.')
    return config


class CheckedConfig:
    """`settings` is a copy in DeepSpeed's present spelling. It still has "auto" and unused keys."""

    def __init__(self, source: Any) -> None:
        self.notes: list[str] = []
        given = dict(read(source))
        if isinstance(switch := given.get("zero_optimization"), bool):
            given["zero_optimization"] = {"stage": int(switch)}
        self.settings = self._section(given, schema.ROOT, "")
        self._check_offloads(self.settings.setdefault("zero_optimization", {}))
        if optimizer := self.settings.get("optimizer"):
            self._check_params(
                "optimizer", schema.OPTIMIZERS.get(optimizer.get("type", "").lower())
            )
        if scheduler := self.settings.get("scheduler"):
            self._check_params("scheduler", schema.SCHEDULES.get(scheduler.get("type")))
            kind = scheduler["params"].get("warmup_type", AUTO)
            if kind not in ("log", "linear", AUTO):
                self.notes.append(
                    f'scheduler.params.warmup_type is {kind!r}, which counts as "log", as in '
                    'DeepSpeed. Write "log" or "linear".'
                )

    def _section(self, given: Any, known: Schema, prefix: str) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise BadConfig(f'has {prefix[:-1]} = {given!r:.60}. Write it as {{"key": value}}.')
        section = {}
        for old, value in given.items():
            key = schema.RENAMED[old] if schema.RENAMED.get(old) in known else str(old)
            if value is None:
                continue
            if key in section:
                raise BadConfig(f"has {prefix}{key} under two of its names. Keep one of them.")
            if key not in known:
                self._note_unknown(prefix, key, known)
                if prefix.endswith(".params."):
                    continue
            rule = known.get(key, schema.anything)
            if isinstance(rule, Unsupported) and given.get("enabled") is False:
                rule = schema.anything
            section[key] = self._value(prefix + key, value, rule)
        return section

    def _value(self, path: str, value: Any, rule: Any) -> Any:
        if isinstance(rule, Mapping):
            return self._section(value, rule, f"{path}.")
        if isinstance(rule, Unsupported):
            if not _is_harmless(value, rule):
                raise BadConfig(
                    f"has {path} = {value!r:.80}, and bucketred lacks {rule.what}. That changes "
                    "results or memory, so remove it, or run this job with DeepSpeed."
                )
        elif rule is schema.MONITOR:
            if isinstance(value, Mapping) and _is_on(value.get("enabled", False)):
                self.notes.append(f"{path} is enabled, and bucketred writes no such log.")
        elif rule is not TUNING_ONLY and value != AUTO:
            try:
                value = rule(value)
            except ValueError as error:
                # A Trainer fills in only the exact word, so another spelling cannot stand for it.
                resembles_auto = isinstance(value, str) and value.strip(" .,").lower() == AUTO
                fix = f'exactly "{AUTO}", or {error}' if resembles_auto else error
                raise BadConfig(f"has {path} = {value!r:.60}. Write {fix}.") from None
        return _copy(value)

    def _note_unknown(self, prefix: str, key: str, known: Schema) -> None:
        if not key.isascii() and not key.isidentifier():
            raise BadConfig(f"has the key {prefix}{key!r}. Use plain quotes and spaces.")
        likely = _likely_key(key, prefix, known)
        guess = f" Did you mean {likely}?" if likely else ""
        # DeepSpeed refuses these too, and a guess would train something else than was meant.
        is_strict = prefix.startswith("zero_optimization.") or prefix.endswith(".params.")
        is_strict &= known is not schema.MUON  # For that it picks the keys that it knows.
        if is_strict and known.get((likely or "").removeprefix(prefix)) is not TUNING_ONLY:
            raise BadConfig(f"has {prefix}{key}, which is unknown.{guess or ' Remove it.'}")
        is_comment = "comment" in key.lower() or key.startswith(("_", "#", "/"))
        # TRL and ms-swift give a reference model such keys as "zero_optimization.overlap_comm".
        only_tunes = schema.ZERO.get(key.removeprefix("zero_optimization.")) is TUNING_ONLY
        if not (is_comment or only_tunes):
            self.notes.append(f"{prefix}{key} is not a key of DeepSpeed's, and is ignored.{guess}")

    def _check_offloads(self, zero: dict[str, Any]) -> None:
        stage = zero.setdefault("stage", 0)
        for old, new in schema.OLD_OFFLOADS.items():
            if zero.pop(old, False) is True:
                zero.setdefault(new, {"device": "cpu"})
        for key, first in _OFFLOADS.items():
            path, device = f"zero_optimization.{key}.device", zero.get(key, {}).get("device")
            if device == "nvme" and (stage == AUTO or stage >= first):
                raise BadConfig(
                    f'has {path} = "nvme", and bucketred lacks NVMe offload. Write "cpu" if the '
                    "host has the memory, or run this job with DeepSpeed."
                )

    def _check_params(self, key: str, known: Schema | None) -> None:
        """Without a schema, they are for a class of torch's, which checks them."""
        if "type" not in self.settings[key]:
            raise BadConfig(f"has no {key}.type. Name one, or remove the section.")
        given = self.settings[key].get("params", {})
        if known is None:
            known = dict.fromkeys(given if isinstance(given, Mapping) else (), schema.anything)
        elif key == "optimizer" and isinstance(given, Mapping) and "max_grad_norm" in given:
            raise BadConfig("has optimizer.params.max_grad_norm. Use gradient_clipping.")
        self.settings[key]["params"] = self._section(given, known, f"{key}.params.")


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(each) for key, each in value.items()}
    return copy.copy(value)


def _is_harmless(value: Any, rule: Unsupported) -> bool:
    if isinstance(value, Mapping):  # A section that has switches is on if one of them is.
        switches = list(_switches_in(value))
        return not any(map(_is_on, switches)) if switches else not value
    if value == AUTO or value == rule.harmless:
        return True
    return _is_on(value) if rule.harmless is True else not _is_on(value)


def _switches_in(section: Mapping[str, Any]) -> Iterator[Any]:
    if "enabled" in section:
        yield section["enabled"]
        return
    for value in section.values():
        if isinstance(value, Mapping):
            yield from _switches_in(value)


def _is_on(value: Any) -> bool:
    try:
        return schema.switch(value)
    except ValueError:
        return value != AUTO


def _likely_key(key: str, prefix: str, known: Schema) -> str | None:
    """A close spelling in the same section, or else the same key in another."""
    if "comment" in key.lower():
        return None
    close = difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1, cutoff=0.75)
    elsewhere = (path for path in _paths(schema.ROOT) if path.rpartition(".")[2] == key)
    if close and difflib.SequenceMatcher(None, key.lower(), close[0]).ratio() > 0.85:
        return prefix + close[0]
    if key in schema.ADAM and not prefix.startswith("optimizer.params"):
        return f"optimizer.params.{key}"
    return next(elsewhere, prefix + close[0] if close else None)


def _paths(section: Schema, prefix: str = "") -> Iterator[str]:
    for key, rule in section.items():
        if key not in ("enabled", "type", "params"):
            yield prefix + key
        if isinstance(rule, Mapping):
            yield from _paths(rule, f"{prefix}{key}.")


class Config(CheckedConfig):
    """As in DeepSpeed, an "auto" that nobody has filled in means the default, if there is one."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.stage: int = self.get("zero_optimization.stage", 0)
        on_host = [key for key in _OFFLOADS if self.get(f"zero_optimization.{key}.device") == "cpu"]
        self.offloads_parameters = "offload_param" in on_host and self.stage == 3
        self.offloads_optimizer = "offload_optimizer" in on_host and self.stage > 0
        fp16, bf16 = self.get("fp16.enabled", False), self.get("bf16.enabled", False)
        if fp16 and bf16:
            raise BadConfig("enables both fp16 and bf16. Choose one.")
        self.dtype = torch.float16 if fp16 else torch.bfloat16 if bf16 else None
        if self.dtype_at("data_types.param_dtype") not in (None, self.dtype or torch.float32):
            raise BadConfig("has a data_types.param_dtype that is not what fp16 and bf16 choose.")
        self.accumulates_in_fp32 = self.dtype_at("data_types.grad_accum_dtype") == torch.float32
        widest = torch.float32 if self.accumulates_in_fp32 else None
        self.reduce_dtype = widest or self.dtype_at("communication_data_type")

    def get(self, path: str, default: Any = None) -> Any:
        *sections, key = path.split(".")
        section = self.settings
        for name in sections:
            section = section.get(name, {})
        return default if section.get(key, AUTO) == AUTO else section[key]

    def dtype_at(self, path: str) -> torch.dtype | None:
        return schema.DTYPES.get(self.get(path))

    def params_of(self, key: str) -> dict[str, Any]:
        """The "params" of the section "optimizer" or "scheduler"."""
        params = dict(self.settings[key]["params"])
        for name, value in params.items():
            if isinstance(value, str) and value == AUTO:
                raise _unresolved(f"{key}.params.{name}")
        return params

    def max_norm(self) -> float:
        """0 for no clipping."""
        if self.settings.get("gradient_clipping") == AUTO:
            raise _unresolved("gradient_clipping")
        return float(self.get("gradient_clipping", 1.0))

    def batch_sizes(self, ranks: int, trains: bool) -> tuple[int, int, int]:
        """Returns the step's size, the micro-batch's size, and the number of micro-batches."""
        total, micro, steps = given = [self.get(key) for key in _BATCH_KEYS]
        if trains and given.count(None) > 1:
            for key in _BATCH_KEYS:
                if self.settings.get(key) == AUTO:
                    raise _unresolved(key)
        if not (total or micro) and trains:
            raise BadConfig(f"has no batch size. Set {_BATCH_KEYS[0]} or {_BATCH_KEYS[1]}.")
        steps = steps or (max(total // (micro * ranks), 1) if total and micro else 1)
        micro = micro or max((total or 1) // (steps * ranks), 1)
        if trains and total not in (None, micro * steps * ranks):
            raise BadConfig(
                f"has {_BATCH_KEYS[0]} = {total}, which is not {_BATCH_KEYS[1]} ({micro}) x "
                f"{_BATCH_KEYS[2]} ({steps}) x the number of ranks ({ranks}). Change one of them."
            )
        return micro * steps * ranks, micro, steps

    def give_notice(self) -> None:
        """One warning, of all that this process has not been told yet."""
        notes = [note for note in self.notes if note not in _mentioned]
        _mentioned.update(notes)
        if notes:
            warnings.warn("\n  ".join(["About the DeepSpeed config:", *notes]), stacklevel=3)


def _unresolved(path: str) -> BadConfig:
    return BadConfig(
        f'has {path} = "auto", and only a Trainer or Accelerate fills that in. Write the value.'
    )
