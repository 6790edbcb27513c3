"""Integer expressions over named sizes, such as `ceil_div(n, 8)`. They never reach `eval`."""

import ast
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

# An operator's meaning is its Python function and its C++ spelling.
_Meaning = tuple[Callable[..., Any], str]
_OPERATORS: dict[type, _Meaning] = {
    ast.Add: (operator.add, "({} + {})"),
    ast.Sub: (operator.sub, "({} - {})"),
    ast.Mult: (operator.mul, "({} * {})"),
    ast.FloorDiv: (operator.floordiv, "gemmery::floor_div({}, {})"),
    ast.Mod: (operator.mod, "gemmery::modulo({}, {})"),
    ast.USub: (operator.neg, "(-{})"),
    ast.Not: (operator.not_, "(!{})"),
    ast.And: (lambda x, y: bool(x and y), "({} && {})"),
    ast.Or: (lambda x, y: bool(x or y), "({} || {})"),
    ast.Eq: (operator.eq, "({} == {})"),
    ast.NotEq: (operator.ne, "({} != {})"),
    ast.Lt: (operator.lt, "({} < {})"),
    ast.LtE: (operator.le, "({} <= {})"),
    ast.Gt: (operator.gt, "({} > {})"),
    ast.GtE: (operator.ge, "({} >= {})"),
}
_FUNCTIONS: dict[str, _Meaning] = {
    "min": (min, "gemmery::smaller<int64_t>({}, {})"),
    "max": (max, "gemmery::larger<int64_t>({}, {})"),
    "ceil_div": (lambda x, y: -(-x // y), "(-gemmery::floor_div(-{}, {}))"),
}
_NEXT_POWER_OF_2: _Meaning = (
    lambda x: 1 << max(int(x) - 1, 0).bit_length(),
    "(int64_t(1) << (63 - __builtin_clzll(gemmery::larger<int64_t>(2 * {} - 1, 1))))",
)
_Tree = int | str | tuple[_Meaning, tuple["_Tree", ...]]


def _chain(meaning: _Meaning, parts: list[_Tree]) -> _Tree:
    return functools.reduce(lambda left, right: (meaning, (left, right)), parts)


def _tree(node: ast.expr) -> _Tree:
    match node:
        case ast.Constant(value=int(number)):
            return int(number)
        case ast.Name(id=name):
            return name
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], (_tree(operand),)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], (_tree(left), _tree(right))
        case ast.BoolOp(op, values):
            return _chain(_OPERATORS[type(op)], [_tree(value) for value in values])
        case ast.Compare(left, ops, rights) if all(type(op) in _OPERATORS for op in ops):
            sides = [_tree(side) for side in (left, *rights)]
            tests: list[_Tree] = [
                (_OPERATORS[type(op)], (sides[i], sides[i + 1])) for i, op in enumerate(ops)
            ]
            return _chain(_OPERATORS[ast.And], tests)
        case ast.Call(ast.Name(id=name), [_, _] as arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name], tuple(_tree(argument) for argument in arguments)
        case ast.Call(ast.Name(id="next_power_of_2"), [argument], []):
            return _NEXT_POWER_OF_2, (_tree(argument),)
        case ast.Call(ast.Name(id="min" | "max" as name), [_, _, *_] as arguments, []):
            return _chain(_FUNCTIONS[name], [_tree(argument) for argument in arguments])
    raise ValueError(
        f"{ast.unparse(node)!r} is not allowed; there are whole numbers, names, + - * // %, "
        "comparisons, and, or, not, min(a, b), max(a, b), ceil_div(a, b) and next_power_of_2(a)"
    )


@functools.cache
def _parsed(expression: str | int) -> _Tree:
    try:
        return _tree(ast.parse(str(expression).strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError(f"{expression!r} is not an expression") from None


def _fold(tree: _Tree, leaf: Callable[[Any], Any], join: Callable[..., Any]) -> Any:
    if not isinstance(tree, tuple):
        return leaf(tree)
    return join(tree[0], *(_fold(part, leaf, join) for part in tree[1]))


def names_in(expression: str | int) -> set[str]:
    """The names that an expression uses. Raises ValueError if it is not a valid expression."""
    names: set[str] = _fold(
        _parsed(expression),
        lambda leaf: {leaf} if isinstance(leaf, str) else set(),
        lambda _, *parts: set().union(*parts),
    )
    return names


def evaluate(expression: str | int, values: Mapping[str, int]) -> int:
    """Evaluates an expression. A division by zero gives zero, as it does in the generated C++."""

    def apply(meaning: _Meaning, *parts: int) -> Any:
        try:
            return meaning[0](*parts)
        except ZeroDivisionError:
            return 0

    def value_of(leaf: str | int) -> int:
        return values[leaf] if isinstance(leaf, str) else leaf

    value: int = _fold(_parsed(expression), value_of, apply)
    return int(value) if isinstance(value, int | np.generic) else value  # A traced size stays one.


def solve_sizes(
    extents: Iterable[tuple[str | int, int]], known: Mapping[str, int]
) -> dict[str, int]:
    """Adds the sizes that follow from tensors' extents, each given as an expression and its value.

    An extent gives a size if it is linear in it, as `2 * d` is, and its other sizes are known.
    """
    sizes, pending = dict(known), sorted(extents, key=lambda each: len(str(each[0])))
    for expression, extent in pending * len(pending):
        if len(unknown := names_in(expression) - sizes.keys()) != 1:
            continue
        name = unknown.pop()
        if expression == name:
            sizes[name] = extent
        elif _degree(_parsed(expression), name) == 1:
            base, at_one = (evaluate(expression, {**sizes, name: x}) for x in (0, 1))
            if at_one != base:
                sizes[name] = (extent - base) // (at_one - base)
    return sizes


def _degree(tree: _Tree, name: str) -> int:
    """The expression's degree as a polynomial in `name`, or at least 2 if it is none."""

    def join(meaning: _Meaning, *parts: int) -> int:
        if meaning[0] in (operator.add, operator.sub, operator.neg):
            return max(parts)
        return sum(parts) * (1 if meaning[0] is operator.mul else 2)

    return int(_fold(tree, lambda leaf: leaf == name, join))


def as_cpp(expression: str | int) -> str:
    return str(_fold(_parsed(expression), str, lambda meaning, *parts: meaning[1].format(*parts)))
