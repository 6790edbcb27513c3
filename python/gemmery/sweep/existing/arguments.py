"""Reads a kernel block's `arguments`, which describe the entry point's parameters in order."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gemmery.errors import unknown
from gemmery.runtime.dtypes import DTYPES
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.dtypes import TENSOR_DTYPES, one_of, read_dtype
from gemmery.sweep.existing.macros import IDENTIFIER
from gemmery.sweep.existing.values import CallVocabulary, RealExpression, given_flag
from gemmery.sweep.expressions import Expression

SYMBOL = re.compile(r"(\w+::)*[A-Za-z_]\w*", re.ASCII)
_STRIDE = re.compile(r"(?P<tensor>\w+)\.(?:strides|stride\(\s*(?P<axis>-?\d{1,3})\s*\))", re.ASCII)
_KEYS_BY_ROLE = {
    "in": ("dtype", "shape", "fill", "symbol", "optional", "strided"),
    "out": ("dtype", "shape", "reduce", "optional", "strided"),
    "inout": ("dtype", "shape", "fill", "strided"),
    "return": ("dtype", "shape"),
    "constant": ("dtype", "shape", "fill", "symbol"),
    "workspace": ("dtype", "shape"),
    "stream": (),
}
_DESCRIPTIONS = {"stream": "the stream", "none": "absent", "text": "a string", "list": "a list"}
_ABSENT = ("None", "null", "nullptr", "")  # JSON's null is read as ""
_REDUCTIONS = ("sum", "min", "max")
_REDUCIBLE = ("fp32", "fp64", "int32", "int64")
_INTEGER_LIMITS = {
    "bool": (0, 1),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
_INTEGER_LIMITS |= {"int": _INTEGER_LIMITS["int32"], "size_t": _INTEGER_LIMITS["uint64"]}
# A scalar is converted to the parameter's own type later, so its dtype need only be wide enough.
_NUMBER_DTYPES = {word: "fp64" if x == "fp64" else "fp32" for word, x in TENSOR_DTYPES.items()}
_NUMBER_DTYPES |= {w: "int32" if x[1] < 2**31 else "int64" for w, x in _INTEGER_LIMITS.items()}


@dataclass(frozen=True)
class Argument:
    entry: Entry
    name: str
    # The role is a key of _KEYS_BY_ROLE, "scalar" (a number that a caller may change), "derived"
    # (an expression of sizes and parameters), "stride", "given" (supplied by a built-in
    # operation), "none" (an absent value), "text" or "list". The role "return" is read as "out".
    role: str
    dtype: str = ""  # A tensor without one has the sweep's.
    shape: tuple[Expression, ...] = ()
    number: float = 0  # the value of a scalar
    expression: Expression | None = None  # the value of a derived argument
    symbol: str = ""  # a global array that receives a copy of the tensor before each launch
    reduce: str = ""
    reduced_axis: int = 0
    fill: Entry | None = None
    others: Entry | None = None  # the values that a scalar is also verified with
    limits: tuple[int, int] | None = None  # an integer's range, if that differs from its dtype's
    tensor: "Argument | None" = None  # the tensor that a stride belongs to
    axis: int = 0
    is_optional: bool = False
    is_strided: bool = False  # a PyTorch tensor that may have gaps
    is_returned: bool = False  # an output that a PyTorch extension returns
    text: str = ""
    items: tuple[Expression, ...] = ()  # those of a list

    @property
    def is_operand(self) -> bool:
        return self.role in ("in", "out", "inout", "constant")

    @property
    def is_pointer(self) -> bool:
        return bool(self.shape) or not self.dtype

    @property
    def is_tensor(self) -> bool:
        return bool(self.shape) or (self.role == "given" and not self.dtype)

    @property
    def is_uint64(self) -> bool:
        return self.limits == _INTEGER_LIMITS["uint64"]

    @property
    def is_computed(self) -> bool:
        """Whether it is an integer that follows from the sizes or the strides."""
        return bool(self.expression or self.tensor) and not self.is_real

    @property
    def is_real(self) -> bool:
        return isinstance(self.expression, RealExpression)

    @property
    def given_flag(self) -> str:
        return given_flag(self.name)

    @property
    def expressions(self) -> list[Expression]:
        return [*self.shape, *self.items, *filter(None, [self.expression])]

    @property
    def in_cpp(self) -> str:
        """The value in the generated code, unless it is computed."""
        if self.role == "stream":
            return "call_.stream"
        if self.role == "workspace" or self.reduce:
            return f"static_cast<void*>(scratch_ + {self.name}_at_)"
        if self.is_operand:
            return f"existing::address_of(arguments_.{self.name}.data)"
        return f"uint64_t(arguments_.{self.name})" if self.is_uint64 else f"arguments_.{self.name}"

    def is_column_major(self, layout: str) -> bool:
        return self.role == "given" and layout["ABC".index(self.name)] == "c"

    def stride_in_cpp(self, axis: int, layout: str) -> str:
        if self.role != "given":
            return f"existing::stride_of(arguments_.{self.name}, {axis})"
        is_leading = axis == self.is_column_major(layout)
        return f"arguments_.ld{self.name.lower()}" if is_leading else "int64_t(1)"

    def description(self, operations_dtype: str) -> str:
        """Describe the argument's type for an error message."""
        if self.role in _DESCRIPTIONS:
            return _DESCRIPTIONS[self.role]
        if self.is_pointer:
            return f"a tensor of {self.dtype or operations_dtype}"
        is_float = DTYPES[self.dtype].is_float and not self.is_computed
        return f"a number of {self.dtype}" if is_float else "an integer"


def read_arguments(
    entries: Sequence[Entry],
    vocabulary: CallVocabulary,
    parameters: Collection[str],
    given: Mapping[str, str],
    usual_dtype: str,
) -> list[Argument]:
    """Read the arguments. Strides are read last, since they may come before their tensors."""
    read = [
        _stride_in(each) or _argument(each, vocabulary, parameters, given, usual_dtype)
        for each in entries
    ]
    tensors = {each.name: each for each in read if isinstance(each, Argument) and each.is_tensor}
    return [
        argument
        for entry, each in zip(entries, read, strict=True)
        for argument in ([each] if isinstance(each, Argument) else _strides(entry, each, tensors))
    ]


def _stride_in(entry: Entry) -> re.Match[str] | None:
    value = entry.fields().get("value") if isinstance(entry.value, dict) else entry
    return _STRIDE.fullmatch(value.text()) if value and isinstance(value.value, str) else None


def _strides(
    entry: Entry, stated: re.Match[str], tensors: Mapping[str, Argument]
) -> Iterator[Argument]:
    """Read `x.stride(0)`, or `x.strides` for one argument for each axis."""
    if (tensor := tensors.get(stated["tensor"])) is None:
        raise entry.error(unknown("tensor", stated["tensor"], tensors))
    if tensor.role == "workspace" or tensor.reduce or tensor.symbol or tensor.is_returned:
        raise entry.error(f"{tensor.name} never has gaps, so write its stride as an expression")
    fields = entry.fields(("name", "dtype", "value")) if isinstance(entry.value, dict) else {}
    word = one_of(fields["dtype"], "dtype", _INTEGER_LIMITS) if "dtype" in fields else "int64"
    rank = len(tensor.shape) or 2
    for axis in [int(stated["axis"])] if stated["axis"] else range(rank):
        if not -rank <= axis < rank:
            raise entry.error(f"{tensor.name} has no axis {axis}, since its rank is {rank}")
        name = fields["name"].text() if "name" in fields else f"{tensor.name}.stride({axis})"
        yield Argument(entry, name, "stride", _NUMBER_DTYPES[word], tensor=tensor, axis=axis % rank)


def _argument(
    entry: Entry,
    vocabulary: CallVocabulary,
    parameters: Collection[str],
    given: Mapping[str, str],
    usual_dtype: str,
) -> Argument:
    """Read one argument. A plain string is `stream`, None, a name in `given` or an expression."""
    if isinstance(entry.value, list):
        items = tuple(map(vocabulary.read, entry.items()))
        return Argument(entry, f"[{', '.join(map(str, items))}]", "list", items=items)
    if isinstance(entry.value, str):
        text = entry.text()
        if text in _ABSENT:
            return Argument(entry, "None", "none")
        if text == "stream" or text in given:
            return Argument(
                entry, text, "given" if text in given else "stream", given.get(text, "")
            )
        return derived_argument(entry, " ".join(text.split()), "", vocabulary)
    fields = entry.fields()
    if "text" in fields:
        if not (text := entry.fields(("name", "text"))["text"].text()).isascii():
            raise fields["text"].error("it must be ASCII")
        return Argument(entry, ascii(text), "text", text=text)
    if "name" not in fields:
        raise entry.error("the key 'name' is missing")
    if not IDENTIFIER.fullmatch(name := fields["name"].text()):
        raise fields["name"].error(f"{name!r:.60} is not letters, digits and underscores")
    if "value" in fields:
        return _number(entry, name, vocabulary)
    role = one_of(fields["role"], "role", _KEYS_BY_ROLE) if "role" in fields else "in"
    entry.fields(("name", "role", *_KEYS_BY_ROLE[role], *["value"] * (role == "in")))
    if role == "stream":
        return Argument(entry, name, role)
    if role == "return" and given.get(name) == "":
        return Argument(entry, name, "given", is_returned=True)
    if "shape" not in fields:
        raise entry.error(f"{name} needs a 'shape' if it is a tensor, or a 'value' if a number")
    if "dtype" in fields and isinstance(fields["dtype"].value, list):
        raise fields["dtype"].error("list several under the top-level key `dtype`, and none here")
    dtype = read_dtype(fields["dtype"]) if "dtype" in fields else usual_dtype
    shape = tuple(map(vocabulary.read, fields["shape"].items()))
    if not shape:
        raise fields["shape"].error("it is empty; a tensor of one element has the shape [1]")
    varying = {*parameters, *vocabulary.of_the_call}
    tuned = [axis for axis, extent in enumerate(shape) if extent.names & varying]
    reduce = one_of(fields["reduce"], "reduction", _REDUCTIONS) if "reduce" in fields else ""
    if reduce and (dtype not in _REDUCIBLE or not (len(tuned) == 1 or len(shape) == 1)):
        raise fields["reduce"].error(
            f"it needs one of {', '.join(_REDUCIBLE)}, and one extent that names a parameter"
        )
    if tuned and not reduce and role != "workspace":
        raise shape[tuned[0]].entry.error(
            "a parameter cannot change what is computed; give an output of partial results "
            "`reduce: sum`, and scratch memory `role: workspace`"
        )
    symbol = fields["symbol"].text() if "symbol" in fields else name * (role == "constant")
    if "symbol" in fields and not SYMBOL.fullmatch(symbol):
        raise fields["symbol"].error(f"{symbol!r:.60} is not the name of an array")
    is_optional, is_strided = (_is_true(fields.get(key)) for key in ("optional", "strided"))
    if (is_optional or is_strided) and (symbol or reduce):
        raise entry.error("a tensor that is copied or reduced is neither optional nor strided")
    return Argument(
        entry, name, "out" if role == "return" else role, dtype, shape,
        symbol=symbol, reduce=reduce, reduced_axis=max(tuned, default=0), fill=fields.get("fill"),
        is_optional=is_optional, is_strided=is_strided, is_returned=role == "return",
    )  # fmt: skip


def _is_true(entry: Entry | None) -> bool:
    return entry is not None and one_of(entry, "value", ("true", "false")) == "true"


def optional_names(entries: Sequence[Entry]) -> list[str]:
    described = (each.fields() for each in entries if isinstance(each.value, dict))
    return [x["name"].text() for x in described if "name" in x and _is_true(x.get("optional"))]


def derived_argument(entry: Entry, name: str, word: str, vocabulary: CallVocabulary) -> Argument:
    """Read an expression. `word` is its dtype, if the sweep states one."""
    value = entry.fields()["value"] if isinstance(entry.value, dict) else entry
    expression = vocabulary.read_value(value)
    is_real = isinstance(expression, RealExpression)
    if is_real and word in _INTEGER_LIMITS:
        raise value.error(f"it is a real number, and no {word}; `//` divides whole numbers")
    dtype = _NUMBER_DTYPES[word or ("fp32" if is_real else "int32")]
    return Argument(entry, name, "derived", dtype, expression=expression)


def _number(entry: Entry, name: str, vocabulary: CallVocabulary) -> Argument:
    fields = entry.fields(("name", "dtype", "value", "role", "others"))
    if "role" in fields:
        one_of(fields["role"], "role for a number", ("in",))
    value, others = fields["value"], fields.get("others")
    word = one_of(fields["dtype"], "dtype", _NUMBER_DTYPES) if "dtype" in fields else ""
    try:
        number = float(value.text())
    except ValueError:
        if others:
            raise others.error("only a constant number has them, not an expression") from None
        return derived_argument(entry, name, word, vocabulary)
    is_digits = re.fullmatch(r"[+-]?\d{1,30}", value.text())
    word = word or ("int64" if is_digits else "fp32")
    dtype = _NUMBER_DTYPES[word]
    if word not in _INTEGER_LIMITS:
        if not abs(number) < (2.0**128 if dtype == "fp32" else math.inf):
            raise value.error(f"{value.text()} is no finite {dtype}")
        return Argument(entry, name, "scalar", dtype, number=number, others=others)
    whole = int(value.text()) if is_digits else value.whole_number()
    least, most = limits = _INTEGER_LIMITS[word]
    if not least <= whole <= most:
        raise value.error(f"{whole} is no {word}, which has {least} to {most}")
    own_limits = None if limits == _INTEGER_LIMITS[dtype] else limits
    return Argument(entry, name, "scalar", dtype, number=whole, others=others, limits=own_limits)
