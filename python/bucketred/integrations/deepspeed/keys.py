"""Goes through a config's keys: converts the values, and finds what to refuse or to mention."""

import copy
import difflib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from bucketred.integrations.deepspeed import schema, values
from bucketred.integrations.deepspeed.schema import TUNING_ONLY, Schema, Unsupported
from bucketred.integrations.deepspeed.text import BadConfig, read

AUTO = "auto"
_OFFLOADS = {"offload_optimizer": 1, "offload_param": 3}  # Each with the stage that first reads it.
_OLD_OFFLOADS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}


class CheckedConfig:
    """`config` is a copy in DeepSpeed's present spelling. It still has "auto" and unused keys."""

    def __init__(self, source: Any) -> None:
        self.tuning: list[str] = []
        self.notes: list[str] = []
        self.config = dict(read(source))
        if isinstance(switch := self.config.get("zero_optimization"), bool):
            self.config["zero_optimization"] = {"stage": int(switch)}
        self.config = self._section(self.config, schema.ROOT, "")
        self._check_offloads(self.config.setdefault("zero_optimization", {}))
        if self.config.get("optimizer"):
            is_adam = self._type_of("optimizer").lower() in ("adam", "adamw")
            self._check_params("optimizer", schema.ADAM if is_adam else None)
        if self.config.get("scheduler"):
            self._check_params("scheduler", schema.SCHEDULES.get(self._type_of("scheduler")))
            self._note_unknown_warmup(self.config["scheduler"]["params"].get("warmup_type", AUTO))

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
            rule = known.get(key, values.anything)
            if isinstance(rule, Unsupported) and given.get("enabled") is False:
                rule = values.anything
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
        elif rule is TUNING_ONLY:
            if value != math.inf:  # Accelerate's steps_per_print, which no user wrote.
                self.tuning.append(path)
        elif value != AUTO:
            try:
                value = rule(value)
            except ValueError as error:
                # A Trainer fills in only the exact word, so another spelling cannot stand for it.
                fix = f'exactly "{AUTO}", or {error}' if _resembles_auto(value) else error
                raise BadConfig(f"has {path} = {value!r:.60}. Write {fix}.") from None
        return _copy(value)

    def _note_unknown(self, prefix: str, key: str, known: Schema) -> None:
        if not key.isascii() and not key.isidentifier():
            raise BadConfig(f"has the key {prefix}{key!r}. Use plain quotes and spaces.")
        likely = _likely_key(key, prefix, known)
        guess = f" Did you mean {likely}?" if likely else ""
        # DeepSpeed refuses these too, and a guess would train something else than was meant.
        is_strict = prefix.startswith(
            ("zero_optimization.", "optimizer.params", "scheduler.params")
        )
        if is_strict and known.get((likely or "").removeprefix(prefix)) is not TUNING_ONLY:
            raise BadConfig(f"has {prefix}{key}, which is unknown.{guess or ' Remove it.'}")
        self.notes.append(f"{prefix}{key} is not a key of DeepSpeed's, and is ignored.{guess}")

    def _note_unknown_warmup(self, kind: Any) -> None:
        if kind not in ("log", "linear", AUTO):
            self.notes.append(
                f'scheduler.params.warmup_type is {kind!r}, which counts as "log", as in '
                'DeepSpeed. Write "log" or "linear".'
            )

    def _check_offloads(self, zero: dict[str, Any]) -> None:
        stage = zero.setdefault("stage", 0)
        for old, new in _OLD_OFFLOADS.items():
            if zero.pop(old, False) is True:
                zero.setdefault(new, {"device": "cpu"})
        for key, first in _OFFLOADS.items():
            path, device = f"zero_optimization.{key}.device", zero.get(key, {}).get("device")
            if device in ("cpu", "nvme") and stage != AUTO and stage < first:
                self.notes.append(f"{path} is ignored at stage {stage}, as in DeepSpeed.")
            elif device == "nvme":
                raise BadConfig(
                    f'has {path} = "nvme", and bucketred lacks NVMe offload. Write "cpu" if the '
                    "host has the memory, or run this job with DeepSpeed."
                )

    def _type_of(self, key: str) -> str:
        if "type" not in self.config[key]:
            raise BadConfig(f"has no {key}.type. Name one, or remove the section.")
        return str(self.config[key]["type"])

    def _check_params(self, key: str, known: Schema | None) -> None:
        """Without a schema, they are for a class of torch's, which checks them."""
        given = self.config[key].get("params", {})
        if known is None:
            known = dict.fromkeys(given if isinstance(given, Mapping) else (), values.anything)
        elif key == "optimizer" and isinstance(given, Mapping) and "max_grad_norm" in given:
            raise BadConfig("has optimizer.params.max_grad_norm. Use gradient_clipping.")
        self.config[key]["params"] = self._section(given, known, f"{key}.params.")


def _copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(each) for key, each in value.items()}
    return copy.copy(value)


def _resembles_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip(" .,").lower() == AUTO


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
        return values.switch(value)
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
