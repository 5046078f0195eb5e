"""What to compile for: TORCH_CUDA_ARCH_LIST, and the cards of this host.

A compute capability is one number here: 8.6 is 86.
"""

import ctypes
import re
from dataclasses import dataclass

LIST_VARIABLE = "TORCH_CUDA_ARCH_LIST"
OLDEST = 70  # The first with __grid_constant__.

# One cubin for each generation from T4 to Blackwell, and PTX for any other card.
COMMON = "7.5+PTX;8.0;9.0;10.0;12.0"

# The names that torch.utils.cpp_extension accepts.
_NAMES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


@dataclass(frozen=True)
class Target:
    """One image of the kernels: a cubin, or PTX for the driver to compile."""

    capability: int
    suffix: str = ""  # "a" is for this very capability, and "f" for its generation.
    is_ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.capability}{self.suffix}"

    @property
    def file_name(self) -> str:
        return f"{self}.{'ptx' if self.is_ptx else 'cubin'}"

    @staticmethod
    def of_file(name: str) -> "Target | None":
        match = re.fullmatch(r"(?:sm|compute)_(\d+)([af]?)\.(cubin|ptx)", name)
        return Target(int(match[1]), match[2], match[3] == "ptx") if match else None

    @property
    def newest(self) -> int:
        """The highest capability that it runs on."""
        if self.suffix == "a":
            return self.capability
        return 9999 if self.is_ptx and not self.suffix else self.capability // 10 * 10 + 9

    def runs_on(self, card: int) -> bool:
        return self.capability <= card <= self.newest

    def rank(self) -> tuple[bool, int, str]:
        """Sorts the better image first: a cubin before PTX, and then the newer one."""
        return self.is_ptx, -self.capability, self.suffix


def dotted(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"


def parse(text: str) -> list[Target]:
    """Empty if the list leaves the choice to the cards that are present."""
    words = text.replace(";", " ").split()
    if words == ["native"]:
        return []
    targets = []
    for entry in (entry for word in words for entry in _NAMES.get(word, word).split()):
        match = re.fullmatch(r"([1-9][0-9]?)\.([0-9])([af]?)(\+PTX)?", entry)
        if match is None:
            raise ValueError(
                f"{LIST_VARIABLE} is {text!r}, and {entry!r} is not a CUDA architecture. Give "
                'compute capabilities or their names, as in "8.0;9.0+PTX" or "Hopper". Or unset '
                "it, to compile for the cards of this host."
            )
        targets.append(Target(int(match[1] + match[2]), match[3]))
        if match[4]:
            targets.append(Target(int(match[1] + match[2]), match[3], is_ptx=True))
    return list(dict.fromkeys(targets))


def best_for(card: int, known: list[int]) -> Target:
    """Chooses among the capabilities that a compiler knows. If none will do, the card's own."""
    targets = (Target(each, is_ptx=is_ptx) for each in known for is_ptx in (False, True))
    usable = (each for each in targets if each.capability >= OLDEST and each.runs_on(card))
    return min(usable, key=Target.rank, default=Target(card))


def cards_present() -> list[int]:
    """Asks NVML, which does not start CUDA: the process can still fork, and choose its cards."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() != 0:
            return []
    except (OSError, AttributeError):
        return []
    cards, count, handle = set(), ctypes.c_uint(), ctypes.c_void_p()
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) != 0:
            continue  # It is another job's.
        status = nvml.nvmlDeviceGetCudaComputeCapability(
            handle, ctypes.byref(major), ctypes.byref(minor)
        )
        if status == 0:
            cards.add(10 * major.value + minor.value)
    nvml.nvmlShutdown()
    return sorted(cards)
