"""What the ranks check before a step or a clip, since each does it to a slice of the same whole."""

import array
import math
import zlib
from typing import Any, NamedTuple, NoReturn

from bucketred import _C
from bucketred._comm.agreement import Problem, name_values
from bucketred._errors import MismatchError
from bucketred._shard.owned_param import Groups, OwnedParam, ParamTable

_OPTIONS = (
    *("lr", "weight_decay", "betas", "eps", "momentum", "maximize", "nesterov"),
    *("ns_steps", "ns_coefficients"),  # Muon's.
    *("d", "beta2_decay", "beta1", "clip_threshold", "decay_rate"),  # Adafactor's.
    *("warmup_steps", "train_mode"),  # Those of schedule-free optimizers.
)


class StepReport(NamedTuple):
    settings: dict[str, float]  # They must be the same on all ranks.
    has_scaled: bool
    has_unscaled: bool
    has_overflowed_elsewhere: bool  # Its scaled loss has, in another optimizer's gradients.
    activity: int
    gradient_factors: float
    has_stored_state: bool  # It has pickled a `state_dict()`.
    term: float | None  # Of the norm, if this rank knows of a need for it.


def compare_step(
    table: ParamTable,
    groups: Groups,
    call: str,
    owned: list[OwnedParam],
    mine: StepReport,
    problem: Problem,
) -> list[StepReport]:
    """Returns each rank's report. Raises on all unless they have the same slices and settings."""
    digest = zlib.crc32(array.array("q", [each.index << 24 | each.group for each in owned]))
    options = [_numbers_in(group) for group in groups]
    digests = [digest, zlib.crc32(repr(options).encode())]
    answers = table.reducer.agree(call, [*digests, mine], problem)
    if any(answer[0] != digests[0] for answer in answers):
        _name_a_difference(table, call, set(owned))
    if any(answer[1] != digests[1] for answer in answers):
        named = {f"{key} of group {n}": each[key] for n, each in enumerate(options) for key in each}
        _check_close(table.reducer.agree(call, named))
    reports = [StepReport(*answer[2]) for answer in answers]
    _check_close([report.settings for report in reports])
    return reports


def compare_uses(reports: list[StepReport]) -> None:
    """Raises on all if ranks have each treated their slice as if it were the whole."""
    factors = [report.gradient_factors for report in reports]
    if not all(math.isclose(each, factors[0], rel_tol=1e-6, abs_tol=1e-9) for each in factors):
        raise MismatchError(
            "The ranks have multiplied or divided .grad by different numbers, and each holds only "
            "a slice of it. Call zero_grad(), and use the same number on every rank, or scale the "
            "loss."
        )
    storing = [rank for rank, report in enumerate(reports) if report.has_stored_state]
    if 0 < len(storing) < len(reports):
        raise MismatchError(
            f"Only {_C.name_ranks(storing)} stored optimizer.state_dict(), which has one rank's "
            "slices, so the job could not resume from it. Call bucketred.save(path, model, "
            "optimizer) on every rank, or store one file for each."
        )


def _numbers_in(group: dict[str, Any]) -> dict[str, float]:
    """A tensor on a device is not worth a sync."""
    numbers = {}
    for key in filter(group.__contains__, _OPTIONS):
        value = group[key]
        parts = enumerate(value) if isinstance(value, tuple | list) else [(None, value)]
        for place, part in parts:
            is_on_host = getattr(part, "is_cpu", False) and part.numel() == 1
            if isinstance(part, int | float) or is_on_host:
                numbers[key if place is None else f"{key}[{place}]"] = float(part)
    return numbers


def _check_close(by_rank: list[dict[str, float]]) -> None:
    """Hosts may differ in the last bit of a scheduler's cosine."""
    for name in dict.fromkeys(name for settings in by_rank for name in settings):
        values = [settings[name] for settings in by_rank if name in settings]
        if not all(math.isclose(value, values[0], rel_tol=1e-9) for value in values):
            raise MismatchError(
                f"{name} is {name_values([settings.get(name) for settings in by_rank])}, and each "
                "rank steps a slice of every parameter. Make it the same on every rank."
            )


def _name_a_difference(table: ParamTable, call: str, stepped: set[OwnedParam]) -> NoReturn:
    names = {parameter: name for name, parameter in table.reducer.parameters().items()}
    mine = {}
    for parameter, each in table.owned.items():
        fate = f"has a gradient in group {each.group}" if each in stepped else "has no gradient"
        mine[names[parameter]] = fate
    by_rank = table.reducer.agree(call, mine)
    for name in names.values():
        fates = [fate.get(name, "is not in the optimizer") for fate in by_rank]
        if len(set(fates)) > 1 and any("group" in fate for fate in fates):
            break
    raise MismatchError(
        f"{name} {name_values(fates)}. Call add_param_group() and zero_grad() in the same way on "
        "every rank."
    )
