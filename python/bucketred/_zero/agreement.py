"""What the ranks check before a step or a clip, since each does it to a slice of the same whole."""

import array
import math
import zlib
from typing import NamedTuple, NoReturn

from bucketred._errors import MismatchError
from bucketred._zero.lineup import Lineup
from bucketred._zero.meeting import meet, name_values
from bucketred._zero.slices import Slice


class Report(NamedTuple):
    settings: dict[str, float]  # They must be the same on all ranks.
    has_scaled: bool
    term: float  # Of the norm.


def agree(
    lineup: Lineup, call: str, slices: list[Slice], mine: Report, problem: str | None
) -> list[Report]:
    """Returns each rank's report. Raises on all unless they have the same slices and settings."""
    digest = zlib.crc32(array.array("q", [each.index << 24 | each.group for each in slices]))
    answers = meet(lineup.runtime.handle, call, [digest, mine], problem)
    if any(theirs != digest for theirs, _ in answers):
        _name_a_difference(lineup, call, set(slices))
    reports = [Report(*report) for _, report in answers]
    for name in dict.fromkeys(name for report in reports for name in report.settings):
        values = [report.settings[name] for report in reports if name in report.settings]
        if not all(math.isclose(value, values[0], rel_tol=1e-9) for value in values):
            raise MismatchError(
                f"{name} is {name_values([each.settings.get(name) for each in reports])}, and "
                "each rank steps a slice of every parameter. Make it the same on every rank."
            )
    return reports


def _name_a_difference(lineup: Lineup, call: str, stepped: set[Slice]) -> NoReturn:
    names = {parameter: name for name, parameter in lineup.runtime.parameters().items()}
    mine = {}
    for parameter, each in lineup.slices.items():
        fate = f"has a gradient in group {each.group}" if each in stepped else "has no gradient"
        mine[names[parameter]] = fate
    by_rank = meet(lineup.runtime.handle, call, mine)
    for name in names.values():
        fates = [fate.get(name, "is not in the optimizer") for fate in by_rank]
        if len(set(fates)) > 1 and any("group" in fate for fate in fates):
            break
    raise MismatchError(
        f"{name} {name_values(fates)}. Call add_param_group() and zero_grad() in the same way on "
        "every rank."
    )
