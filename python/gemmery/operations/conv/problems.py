"""The columns of a convolution's problem files, besides its sizes."""

from collections.abc import Mapping, Sequence

from gemmery.calls.gemm_abi import ACTIVATIONS
from gemmery.contracts.problem_formats import ProblemFormats, Record, Translation
from gemmery.errors import unknown

ADDENDS = ("bias", "residual")
_SQUARE = ("kernel", "stride", "padding", "dilation")  # Each of these sets both axes.
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class ConvFormats(ProblemFormats):
    keys = (*_SQUARE, *ADDENDS, "activation")

    def translate(self, record: Record) -> Translation:
        if "kernel" not in record and not {"kernel_h", "kernel_w"} <= record.keys():
            raise ValueError("kernel is missing; a problem needs that, or kernel_h and kernel_w")
        given = {
            f"{name}_{axis}": record[name]
            for name in _SQUARE
            for axis in "hw"
            if name in record and f"{name}_{axis}" not in record
        }
        words = [name for name in ADDENDS if _truth(name, record.get(name, "no"))]
        if (activation := record.get("activation", "none").lower()) not in ACTIVATIONS:
            raise ValueError(unknown("activation", activation, ACTIVATIONS))
        words += [activation] * (activation != "none")
        return Translation(given=given, settled=frozenset(self.keys), needs=self.needs_of(words))

    def needs_of(self, words: Sequence[str]) -> Mapping[str, str]:
        needs: dict[str, str] = {}
        for word in words:
            if word not in (*ADDENDS, *ACTIVATIONS[1:]):
                raise ValueError(unknown("fusion", word, (*ADDENDS, *ACTIVATIONS[1:])))
            if needs.setdefault(word if word in ADDENDS else "activation", word) != word:
                raise ValueError("a problem has at most one activation")
        return needs

    def fusion(self, needs: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(needs[key] for key in ("bias", "activation", "residual") if key in needs)


def _truth(name: str, text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError(f"{name} is {text!r:.40}, and must be true or false")
    return _TRUTHS[text.lower()]
