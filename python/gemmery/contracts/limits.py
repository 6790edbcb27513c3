"""How far a user's kernel has been verified. Its release refuses a call that goes further."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

from gemmery.contracts.cases import Case
from gemmery.contracts.signature import Signature


@dataclass(frozen=True)
class Range:
    """The values that a scalar may have. An end that is None is the type's own."""

    least: float | None
    most: float | None
    others: tuple[float, ...] = ()  # single values outside the range

    def __contains__(self, value: float) -> bool:
        is_above_least = self.least is None or value >= self.least
        return value in self.others or (
            is_above_least and (self.most is None or value <= self.most)
        )

    def __str__(self) -> str:
        least, most = (x if x is None else _spelled(x) for x in (self.least, self.most))
        if least is None or most is None:
            span = f"up to {most}" if least is None else f"from {least} up"
        else:
            span = f"= {least}" if least == most else f"from {least} to {most}"
        return " or ".join([span, *map(_spelled, self.others)])


def _spelled(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:g}"


@dataclass(frozen=True)
class Limits:
    sizes: Mapping[str, int]  # the largest verified value of each size
    elements: int  # the largest verified number of elements in one tensor
    scalars: Mapping[str, Range] = field(default_factory=dict)  # only the scalars that have limits
    positive: tuple[str, ...] = ()  # the sizes that may not be 0

    @classmethod
    def covering(cls, signature: Signature, cases: Iterable[Case]) -> "Limits":
        limits = cls({}, 0)
        for case in cases:
            operands = signature.operands(case)
            call = signature.call(case, [each.view(0) for each in operands])
            sources = zip((*signature.sizes, "batch"), signature.size_sources, strict=False)
            sizes = {name: source.read(call) for name, source in sources}
            limits |= cls(sizes, max(each.elements for each in operands))
        return limits

    def __or__(self, other: "Limits") -> "Limits":
        """The sizes that either covers, with the scalars that both allow."""
        sizes = {n: max(x, self.sizes.get(n, 0)) for n, x in {**self.sizes, **other.sizes}.items()}
        scalars = {**self.scalars, **other.scalars}
        for name in self.scalars.keys() & other.scalars.keys():
            a, b = self.scalars[name], other.scalars[name]
            scalars[name] = Range(
                max((x for x in (a.least, b.least) if x is not None), default=None),
                min((x for x in (a.most, b.most) if x is not None), default=None),
                tuple(x for x in sorted({*a.others, *b.others}) if x in a and x in b),
            )
        return Limits(
            sizes,
            max(self.elements, other.elements),
            scalars,
            tuple(sorted({*self.positive, *other.positive})),
        )

    def __str__(self) -> str:
        sizes = (
            f"{name} {'from 1' if name in self.positive else 'up'} to {most}"
            for name, most in self.sizes.items()
        )
        scalars = (f"{name} {allowed}" for name, allowed in self.scalars.items())
        return ", ".join([*sizes, f"tensors of up to {self.elements} elements", *scalars])

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Limits":
        stored = json.loads(text)
        scalars = {
            name: Range(each["least"], each["most"], tuple(each["others"]))
            for name, each in stored["scalars"].items()
        }
        return cls(stored["sizes"], stored["elements"], scalars, tuple(stored["positive"]))
