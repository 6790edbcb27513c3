"""The limit that budget= sets, and the size of round that it allows."""

import math
import re
from dataclasses import dataclass

ROUND_KERNELS = 16
_FEWEST_KERNELS = 4
_FEWEST_ROUNDS = 8  # a search learns only between its rounds
_SECONDS = {"s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Budget:
    """A limit on kernels or on time. Exactly one of the two is finite."""

    kernels: float = math.inf
    seconds: float = math.inf

    @classmethod
    def parse(cls, text: str) -> "Budget":
        if re.fullmatch(r"[0-9]{1,9}", text) and int(text):
            return cls(kernels=int(text))
        if re.fullmatch(r"([0-9]{1,9}(\.[0-9]+)?[smh])+", text):
            parts = re.findall(r"([0-9.]+)([smh])", text)
            if seconds := sum(float(amount) * _SECONDS[unit] for amount, unit in parts):
                return cls(seconds=seconds)
        raise ValueError(
            "it must be a number of kernels above 0, as in 200, or a time, as in 90s, 10m or 1h30m"
        )

    @property
    def is_time(self) -> bool:
        return self.seconds < math.inf

    def __str__(self) -> str:
        return f"{self.seconds:g} s" if self.is_time else f"{self.kernels} kernels"

    def round_kernels(self, problems: int, compilers: int) -> int:
        """Choose the kernels per round. More problems get longer rounds, since set-up is slow."""
        wanted = max(ROUND_KERNELS, 3 * problems, compilers)
        affordable = 4 * compilers if self.is_time else int(self.kernels) // _FEWEST_ROUNDS
        return max(min(wanted, affordable), _FEWEST_KERNELS)
