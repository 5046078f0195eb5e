"""The engine's methods that save and load."""

import abc
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from bucketred._checkpoint import folder, saving, torn
from bucketred._checkpoint.ranks import Ranks
from bucketred._ddp.wrapper import DDP
from bucketred._shard.state import ShardState
from bucketred._shard.unshard.sharded_param import copy_of
from bucketred.integrations.deepspeed import checkpoints
from bucketred.integrations.deepspeed.config import Config

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class EngineFiles(DDP):
    optimizer: Any
    lr_scheduler: Any
    global_rank: int
    global_steps: int
    _config: Config
    _accumulation: int
    # For an engine without a scheduler: the step of its last load, and the scheduler's state then.
    _loaded_schedule: tuple[int, Any] = (0, None)

    @abc.abstractmethod
    def _restart_step(self) -> None: ...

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
        record = {
            "counters": {name: getattr(self, name) for name in _COUNTERS},
            "lr_scheduler": self._schedule(),
            "client_state": dict(client_state or {}),
        }
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        options = {"is_latest": save_latest, "omit_frozen": exclude_frozen_parameters}
        checkpoints.save(self, self.optimizer, save_dir, name, record, **options)
        return True

    def _schedule(self) -> Any:
        if self.lr_scheduler is not None:
            return self.lr_scheduler.state_dict()
        step, state = self._loaded_schedule
        return state if step == self.global_steps else None

    def load_checkpoint(
        self,
        load_dir: Any,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Collective. Returns the path and the client's state, or two Nones without a tag."""
        if (path := checkpoints.find(self, load_dir, None if tag is None else str(tag))) is None:
            return None, None
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        has_scheduler = self.lr_scheduler is not None
        schedules = has_scheduler and load_lr_scheduler_states and not load_module_only
        record = checkpoints.load(
            self, optimizer, path, strict=load_module_strict, needs_schedule=schedules
        )
        self._restart_step()
        if record and not load_module_only:
            vars(self).update({name: record["counters"][name] for name in _COUNTERS})
            self.micro_steps = self.global_steps * self._accumulation
            if schedules:
                self.lr_scheduler.load_state_dict(record["lr_scheduler"])
            elif load_lr_scheduler_states:
                self._loaded_schedule = self.global_steps, record["lr_scheduler"]
        return str(path), record.get("client_state", {})

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Whole weights on rank 0's host, and None on the others.

        The others read as well, and keep nothing. On NCCL that serves rank 0, and elsewhere rank 0
        may call it alone, as some scripts do.
        """
        self._reducer.listener(ShardState).check_filled()
        state, copies = self.module.state_dict(keep_vars=True), {}
        store, is_first = self._reducer.listener(ShardState).store, self.global_rank == 0
        if not is_first and not (store and store.is_ordered):
            return None
        for key, value in list(state.items()):
            is_frozen = isinstance(value, torch.nn.Parameter) and not value.requires_grad
            if is_frozen and exclude_frozen_parameters:
                del state[key]
            elif isinstance(value, torch.Tensor):
                if id(value) not in copies:
                    whole = copy_of(value, "cpu" if is_first else None)
                    copies[id(value)] = whole if is_first else None
                state[key] = copies[id(value)]
        return state if is_first else None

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
            saving.save(path, self, None, None, omit_frozen=exclude_frozen_parameters)
            warnings.warn(
                "stage3_gather_16bit_weights_on_model_save is off, so the weights are saved in "
                f"slices. For one file, run python -m bucketred.export {path} model.safetensors.",
                stacklevel=2,
            )
            return False
        ranks.run(lambda: torn.check_is_whole(self._reducer))
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        ranks.from_first(lambda: folder.write_atomically(file, lambda f: torch.save(state, f)))
        return True

    save_fp16_model = save_16bit_model
