"""The one line by which rank 0 says that bucketred is in DeepSpeed's place.

It is about the model that is trained. Reference models and teachers get engines too, often first,
and with an optimizer that never steps if the config has one.
"""

import functools
import inspect
import multiprocessing.util
import sys
from typing import Any

from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer
from bucketred.integrations.deepspeed import entry
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine

_is_said = False


@functools.wraps(entry.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    results = entry.initialize(*args, **kwargs)
    engine = results[0]
    if engine.global_rank == 0 and not _is_said:
        given = inspect.signature(entry.initialize).bind(*args, **kwargs).arguments
        is_meant = given.get("optimizer") is not None or given.get("model_parameters") is not None
        line = _describe(engine)
        if engine.basic_optimizer is None:
            _say_at_exit(line)
        elif is_meant:
            _say(line)
        else:
            engine._reducer.subscribe(_AtFirstRound(line))
            _say_at_exit(line)
    return results


def _describe(engine: DeepSpeedEngine) -> str:
    config, trains = engine._config, engine.basic_optimizer is not None
    details = [
        f"ZeRO stage {config.stage}",
        "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "no cast",
        *["optimizer on the host"] * (trains and config.offloads_optimizer),
        *["parameters on the host"] * config.offloads_parameters,
        *["no optimizer"] * (not trains),
        f"{engine.world_size} rank{'s' * (engine.world_size > 1)}",
    ]
    line = f"bucketred: this run uses bucketred in place of DeepSpeed: {', '.join(details)}."
    if trains and "gradient_clipping" not in config.settings:
        return f"{line} gradient_clipping is not set, so it is 1.0, as in DeepSpeed 0.20."
    return line


def _say(line: str) -> None:
    global _is_said
    if not _is_said:
        _is_said = True
        sys.stderr.write(f"{line}\n")  # In one piece, among the other ranks' output.
        sys.stderr.flush()


def _say_at_exit(line: str) -> None:
    """Unlike `atexit`, this runs in a rank that was forked, and not again in a loader's worker."""
    multiprocessing.util.Finalize(None, _say, (line,), exitpriority=0)


class _AtFirstRound(Listener):
    def __init__(self, line: str) -> None:
        self._line = line

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        _say(self._line)
