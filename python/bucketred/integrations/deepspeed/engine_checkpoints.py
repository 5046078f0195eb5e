"""The engine's methods that save and load, in DeepSpeed's layout.

That is a folder for each tag, and a file that names the latest. Each tag's folder is a checkpoint
of `bucketred.save`, whose `extra` is the engine's record, or one that DeepSpeed has written.
"""

import argparse
import functools
import types
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path, PosixPath
from typing import Any

import torch

from bucketred._checkpoint import folder, history, save_load
from bucketred._checkpoint.deepspeed import files, pickles
from bucketred._checkpoint.ranks import Ranks
from bucketred._checkpoint.reader import Reader
from bucketred._checkpoint.schema import (
    ENGINE_COUNTERS,
    ENGINE_FORMAT,
    ENGINE_KEY,
    EXTRA,
    engine_record,
)
from bucketred._ddp.wrapper import DDP
from bucketred._errors import Error
from bucketred._shard.state import ShardState
from bucketred._shard.unshard.sharded_param import copy_of
from bucketred._util import serialize
from bucketred.integrations.deepspeed.client_state import pack, unpack
from bucketred.integrations.deepspeed.config import Config
from bucketred.integrations.deepspeed.schedules import check_is_of, fitted

_CLIENT_TYPES = [argparse.Namespace, types.SimpleNamespace, PosixPath]  # Of parsed arguments.
# DeepSpeed leaves a script beside the tags. Checkpoints keep this one, so its import must last.
_CONVERTER = '''\
"""Writes these checkpoints' weights in fp32, with bucketred: python zero_to_fp32.py . FOLDER"""

from bucketred.integrations.deepspeed.package.zero_to_fp32 import *

if __name__ == "__main__":
    main()
'''


class EngineCheckpoints(DDP):
    optimizer: Any
    basic_optimizer: Any
    lr_scheduler: Any
    global_rank: int
    global_steps: int
    micro_steps: int
    _first_micro_step: int
    _config: Config
    _accumulation: int
    _restart_step: Callable[[], None]
    # For an engine without a scheduler: the step of its last load, and the scheduler's state then.
    _loaded_schedule: tuple[int, Any] = (0, None)

    @property
    def _trained_by(self) -> Any:
        return None if self.basic_optimizer is None else self.optimizer

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        key = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
        return bool(self._config.get(key))

    def save_checkpoint(
        self,
        save_dir: Any,
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. It writes `save_dir/tag` as `bucketred.save` does."""
        loaded_at, schedule = self._loaded_schedule
        if self.lr_scheduler is not None:
            schedule = self.lr_scheduler.state_dict()
        elif loaded_at != self.global_steps:
            schedule = None
        counters = {name: getattr(self, name) for name in ENGINE_COUNTERS}
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        ranks, root = _begin(self, "save_checkpoint()", save_dir, name)
        with serialize.allowing(_CLIENT_TYPES):
            optimizer = self._trained_by
            packed = ranks.run(lambda: pack(dict(client_state or {})))
            record = engine_record(counters, schedule, packed)
            save_load.save(
                root / name, self, optimizer, record, omit_frozen=exclude_frozen_parameters
            )
        texts = {"zero_to_fp32.py": _CONVERTER, **({folder.LATEST: name} if save_latest else {})}
        ranks.from_first(lambda: _write_texts(root, texts))
        return True

    def load_checkpoint(
        self,
        load_dir: Any,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Collective. Returns the path and the client's state, or two Nones without a tag."""
        if custom_load_fn is not None:
            raise Error(
                "load_checkpoint() reads each rank's slices in place, so it has no state dict for "
                "a custom_load_fn. Call that yourself, with dst=engine.module and "
                "src=get_fp32_state_dict_from_zero_checkpoint(load_dir)."
            )
        if (path := _find(self, load_dir, None if tag is None else str(tag))) is None:
            return None, None
        optimizer = self._trained_by if load_optimizer_states and not load_module_only else None
        has_scheduler = self.lr_scheduler is not None
        schedules = has_scheduler and load_lr_scheduler_states and not load_module_only
        is_deepspeeds = files.is_checkpoint(path)

        def check(extra: Any) -> dict[str, Any]:
            record = _record_in(extra, needs_schedule=schedules)
            if schedules and is_deepspeeds:
                check_is_of(self.lr_scheduler, record["lr_scheduler"])
            return record

        # As in DeepSpeed, whose stage 3 has no other weights than the masters.
        has_masters = self._config.stage >= (3 if load_module_only else 1)
        options = {"strict": load_module_strict, "masters_of": has_masters and self._trained_by}
        with serialize.allowing(_CLIENT_TYPES):
            record = check(save_load.load_checked(path, self, optimizer, check, **options))
        self._restart_step()
        client_state, schedule = record.get("client_state", {}), record.get("lr_scheduler")
        if record and not load_module_only:
            vars(self).update({name: record["counters"][name] for name in ENGINE_COUNTERS})
            self.micro_steps = self._first_micro_step = self.global_steps * self._accumulation
            if schedules:
                own, groups = self.lr_scheduler.state_dict(), self.optimizer.param_groups
                self.lr_scheduler.load_state_dict(fitted(schedule, own, groups))
            elif load_lr_scheduler_states and not isinstance(schedule, pickles.Unread):
                self._loaded_schedule = self.global_steps, schedule
        if not is_deepspeeds:
            with serialize.allowing(_CLIENT_TYPES):
                client_state = unpack(client_state)
        elif not (has_scheduler or load_lr_scheduler_states or schedule is None):
            client_state["lr_scheduler"] = schedule  # A client's takes the place of the engine's.
        return str(path), client_state

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Whole weights on rank 0's host, and None on the others.

        Rank 0 may call it alone, as some scripts do. On NCCL it is faster if the others read along,
        so they do, for as long as rank 0 keeps up.
        """
        self._reducer.listener(ShardState).check_filled()
        state, copies = self.module.state_dict(keep_vars=True), {}
        unsharder, is_first = self._reducer.listener(ShardState).unsharder, self.global_rank == 0
        if not is_first and not (unsharder and unsharder.is_ordered):
            return None
        lone_gathers = unsharder.count_lone_gathers() if unsharder else 0
        for key, value in list(state.items()):
            if not is_first and unsharder and unsharder.count_lone_gathers() > lone_gathers:
                break
            is_frozen = isinstance(value, torch.nn.Parameter) and not value.requires_grad
            if is_frozen and exclude_frozen_parameters:
                del state[key]
            elif isinstance(value, torch.Tensor):
                if id(value) not in copies:
                    whole = copy_of(value, "cpu" if is_first else None)
                    copies[id(value)] = whole if is_first else None
                state[key] = copies[id(value)]
        return state if is_first else None

    def _consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        return self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> Any:
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(
        self,
        checkpoint: Mapping[str, Any],
        strict: bool = True,
        custom_load_fn: Any = None,
        **_: Any,
    ) -> None:
        """Collective."""
        if custom_load_fn:
            custom_load_fn(src=checkpoint["module"], dst=self.module)
        else:
            self.module.load_state_dict(checkpoint["module"], strict)

    def save_16bit_model(
        self,
        save_dir: Any,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. If stage 3's config does not let it gather the weights, it returns False, and
        saves them as a checkpoint beside where the file would be."""
        ranks = Ranks(self, "save_16bit_model()")
        file = ranks.run(lambda: folder.as_path(save_dir) / save_filename)
        if self._config.stage == 3 and not self.zero_gather_16bit_weights_on_model_save():
            path = file.with_name(f"{file.name}.sharded")
            save_load.save(path, self, None, None, omit_frozen=exclude_frozen_parameters)
            warnings.warn(
                "stage3_gather_16bit_weights_on_model_save is off, so the weights are saved in "
                f"slices. For one file, run python -m bucketred.export {path} model.safetensors.",
                stacklevel=2,
            )
            return False
        ranks.run(history.History(self._reducer).check_is_whole)
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        ranks.from_first(lambda: folder.write_atomically(file, lambda f: torch.save(state, f)))
        return True

    save_fp16_model = save_16bit_model


def stored_record(reader: Reader) -> dict[str, Any]:
    """Rank 0's, with its client state still packed. It needs no process group."""
    with serialize.allowing(_CLIENT_TYPES):
        return _record_in(reader.value(EXTRA), needs_schedule=False)


def _write_texts(root: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        folder.write_atomically(
            root / name, functools.partial(Path.write_bytes, data=text.encode())
        )


def _begin(engine: DDP, call: str, root: Any, tag: str | None) -> tuple[Ranks, Path]:
    ranks = Ranks(engine, call)
    path = ranks.run(lambda: folder.as_path(root))
    ranks.require_same(lambda: {"The tag": tag})
    return ranks, path


def _find(engine: DDP, root: Any, tag: str | None) -> Path | None:
    """As in DeepSpeed, None and a warning if nothing names a tag, as at a script's first start."""
    ranks, root = _begin(engine, "load_checkpoint()", root, tag)
    fix = "Pass a tag that was saved, or none for the latest."
    if tag is None:
        tag = next(filter(None, ranks.gather(lambda: _latest_tag(root))), None)
        fix = f"{root / folder.LATEST} names it. Pass a tag that is there, or restore that one."
    if tag is None:
        message = f"{root / folder.LATEST} does not exist, so no checkpoint is loaded."
        warnings.warn(message, stacklevel=3)
        return None
    path: Path = root / tag
    if all(ranks.gather(lambda: folder.why_absent(path))):
        raise folder.Absent(f"load_checkpoint() failed: {root} has no checkpoint {tag!r}. {fix}")
    return path


def _latest_tag(root: Path) -> str | None:
    tag = folder.latest_tag(root)
    if tag is None and (root / "latest_universal").exists():
        raise Error(f"What {root / 'latest_universal'} names {files.UNIVERSAL}")
    if tag is None and ((root / folder.MANIFEST).exists() or files.is_checkpoint(root)):
        raise Error(
            f"{root} is one checkpoint, not a folder of them. Pass {root.parent} and the tag "
            f"{root.name!r}."
        )
    return tag


def _record_in(extra: Any, needs_schedule: bool) -> dict[str, Any]:
    """Empty for a checkpoint that `bucketred.save` wrote by itself."""
    if not (isinstance(extra, dict) and ENGINE_KEY in extra):
        return {}
    if (found := extra[ENGINE_KEY]) != ENGINE_FORMAT:
        raise Error(
            f"The engine's record has format {found}, and this release reads {ENGINE_FORMAT}. "
            "Upgrade bucketred."
        )
    if needs_schedule and extra["lr_scheduler"] is None:
        raise Error(
            "The checkpoint was saved without a scheduler, so the engine's cannot be resumed. Pass "
            "load_lr_scheduler_states=False to begin its schedule anew."
        )
    if needs_schedule and isinstance(schedule := extra["lr_scheduler"], pickles.Unread):
        raise Error(
            f"The checkpoint's schedule {pickles.explain_unread([schedule._name])} Or pass "
            "load_lr_scheduler_states=False to begin it anew."
        )
    return extra
