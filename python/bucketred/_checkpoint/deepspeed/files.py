"""The files in the folder of one tag.

mp_rank_00_model_states.pt                     Up to stage 2: rank 0's module, and the engine
zero_pp_rank_R_mp_rank_00_model_states.pt      At stage 3: each rank's, with no trained weights
[bf16_]zero_pp_rank_R_mp_rank_00_optim_states.pt   From stage 1 on: each rank's partition
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bucketred._checkpoint import folder, schema
from bucketred._checkpoint.deepspeed import pickles
from bucketred._errors import Error

_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
_OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt".format
_FROM_WEIGHTS = "Convert its weights with DeepSpeed, and start from those."
UNIVERSAL = (
    "is a universal checkpoint of DeepSpeed's. Pass the one that it was converted from, which "
    "loads on any number of ranks."
)


def is_checkpoint(root: Path) -> bool:
    """Whether DeepSpeed has written to the folder, and no save has replaced that since."""
    if not (names := folder.deepspeeds_in(root)) or not (root / folder.MANIFEST).exists():
        return bool(names)
    try:
        old = folder.read_manifest(root).supersedes
    except Error:  # Reading it as ours reports that.
        return False
    found = folder.digests_of_deepspeeds(root).items()
    return not found <= (old if isinstance(old, dict) else {}).items()


def set_aside(root: Path, extra: Any) -> None:
    """After a save into the same folder. DeepSpeed's tools would take its files for the new
    checkpoint, so those of another step are moved. None is changed or deleted."""
    if not (names := folder.deepspeeds_in(root)):
        return
    is_engines = isinstance(extra, dict) and schema.ENGINE_KEY in extra
    with contextlib.suppress(Exception):
        steps = Files(root).model(0).get("global_steps")
        if is_engines and steps == extra["counters"]["global_steps"]:
            return
    aside = Path(tempfile.mkdtemp(prefix="deepspeed-", dir=root))
    aside.chmod(root.stat().st_mode)
    for name in names:
        (root / name).rename(aside / name)


class Files:
    """A file is parsed when it is first needed. Only rank 0's model is kept whole."""

    def __init__(self, root: Path) -> None:
        self.root, self._names = root, set(folder.deepspeeds_in(root))
        self._check_names()
        self.is_stage_3 = any(name.endswith(f"_{_WHOLE_MODEL}") for name in self._names)
        self.first_model = self._require(_MODEL(0) if self.is_stage_3 else _WHOLE_MODEL)
        self._models = {0: self._load(self.first_model.name, "module")}
        self._fragments: dict[int, Any] = {}
        self._optimizers: dict[int, dict[str, Any]] = {}
        first = self.model(0)
        degrees = first.get("checkpoint_parallel_dimensions") or {0: first.get("mp_world_size", 1)}
        if max(degrees.values()) > 1 or first["module"] is None:
            raise self._parallel("model or pipeline")
        # At stage 0 the optimizer is in the model's file.
        self.is_partitioned = first.get("param_shapes") is not None
        self.has_partitions = any(name.endswith("_optim_states.pt") for name in self._names)

    def _parallel(self, kind: str) -> Error:
        return Error(
            f"DeepSpeed wrote {self.root} with {kind} parallelism, which bucketred lacks. "
            f"{_FROM_WEIGHTS}"
        )

    def _check_names(self) -> None:
        if (self.root / "zero").is_dir():
            raise Error(f"{self.root} {UNIVERSAL}")
        if (self.root / "offloaded_tensors").is_dir():
            raise Error(
                f"DeepSpeed wrote {self.root} with its optimizer on NVMe, which bucketred lacks. "
                "Resume it there, and save the weights with save_16bit_model()."
            )
        if any("expert_" in name or name.startswith("expp_") for name in self._names):
            raise self._parallel("expert")
        if any("mp_rank_00_" not in name for name in self._names):
            raise self._parallel("model or pipeline")

    def _require(self, name: str) -> Path:
        """In bf16, some names have a prefix."""
        found = sorted({name, f"bf16_{name}"} & self._names)
        if not found:
            raise Error(
                f"{self.root} lacks DeepSpeed's {name}. Copy the files of all ranks into one "
                "folder, which every rank can read."
            )
        return max((self.root / each for each in found), key=lambda file: file.stat().st_mtime)

    def _load(self, name: str, key: str) -> dict[str, Any]:
        state = pickles.load(file := self._require(name))
        if not (isinstance(state, dict) and key in state):
            raise folder.Damaged(file, "is not what DeepSpeed writes")
        return state

    @contextlib.contextmanager
    def interpreting(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Error(
                f"{self.root} is not as DeepSpeed 0.9 to 0.20 writes it ({error!r:.200}). "
                f"{_FROM_WEIGHTS}"
            ) from error

    def model(self, rank: int) -> dict[str, Any]:
        if rank not in self._models:
            state = self._load(_MODEL(rank), "module")
            if state.get("global_steps") != self._models[0].get("global_steps"):
                raise self._mixed(_MODEL(rank))
            self._models = {0: self._models[0], rank: state}
        return self._models[rank]

    def fragments(self, rank: int) -> dict[str, pickles.StoredTensor]:
        """A rank's partitions of the frozen parameters, at stage 3."""
        if rank not in self._fragments:
            self._fragments[rank] = self.model(rank)["frozen_param_fragments"]
        return self._fragments[rank]  # type: ignore[no-any-return]

    def optimizer(self, rank: int) -> dict[str, Any]:
        if rank not in self._optimizers:
            state = self._load(_OPTIMIZER(rank), "optimizer_state_dict")["optimizer_state_dict"]
            state.pop("param_slice_mappings", None)
            if rank and _fingerprint(state) != _fingerprint(self.optimizer(0)):
                raise self._mixed(_OPTIMIZER(rank))
            self._optimizers[rank] = state
        return self._optimizers[rank]

    def _mixed(self, name: str) -> Error:
        return folder.Damaged(self._require(name), "is of another save than rank 0's file")

    @functools.cached_property
    def partitions(self) -> int:
        """How many ranks have a partition. All their files are there."""
        counts = self.optimizer(0)["partition_count"]
        count: int = max(counts) if isinstance(counts, list) else counts
        for rank in range(count):
            self._require(_OPTIMIZER(rank))
        return count


def _fingerprint(optimizer: dict[str, Any]) -> object:
    """The same on all ranks of one save. A save over an older one may have been cut short."""
    inner = optimizer.get("base_optimizer_state") or optimizer.get("optimizer_state_dict", [])
    states = inner["state"].values() if isinstance(inner, dict) else inner
    steps = {float(pickles.revive_all(each["step"], "step")) for each in states if "step" in each}
    return optimizer["partition_count"], steps
