"""The expressions of a kernel block that go beyond whole numbers of the sizes and parameters."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gemmery.sweep.documents import Entry
from gemmery.sweep.expressions import Expression, Vocabulary, number_for

NUM_SMS = "num_sms"
_PRESENCE = re.compile(r"\b(\w+)\s+is\s+(not\s+)?None\b")
# Each has its Python function and its C++ spelling.
_OPERATIONS: dict[object, tuple[Callable[..., float], str]] = {
    ast.Add: (operator.add, "({} + {})"),
    ast.Sub: (operator.sub, "({} - {})"),
    ast.Mult: (operator.mul, "({} * {})"),
    ast.Div: (operator.truediv, "({} / {})"),
    ast.Pow: (math.pow, "pow({}, {})"),
    ast.USub: (operator.neg, "(-{})"),
    ("min", 2): (min, "fmin({}, {})"),
    ("max", 2): (max, "fmax({}, {})"),
    ("rsqrt", 1): (lambda x: 1 / math.sqrt(x), "(1 / sqrt({}))"),
    **{(f, 1): (getattr(math, f), f"{f}({{}})") for f in ("sqrt", "exp", "log", "log2")},
}
_REAL_SYNTAX = re.compile(
    r"(?<!/)/(?!/)|\*\*|\b(r?sqrt|exp|log2?)\s*\(|\d\.|\.\d|\b\d+e[+-]?\d", re.IGNORECASE
)
_Tree = float | Expression | tuple[object, list["_Tree"]]


def given_flag(tensor: str) -> str:
    """Name the variable that says whether a call has an optional tensor."""
    return f"{tensor}_is_given_"


@dataclass(frozen=True)
class RealExpression(Expression):
    """A floating-point expression, such as `1 / sqrt(n)`. Its leaves are whole-number ones."""

    tree: _Tree = 0.0

    def value(self, values: Mapping[str, object]) -> Any:
        def fold(tree: _Tree) -> float:
            if isinstance(tree, tuple):
                return _OPERATIONS[tree[0]][0](*map(fold, tree[1]))
            return float(tree.value(values)) if isinstance(tree, Expression) else tree

        try:
            return fold(self.tree)
        except (ArithmeticError, ValueError):
            return math.nan

    def in_cpp(self, constants: Mapping[str, object]) -> str:
        def fold(tree: _Tree) -> str:
            if isinstance(tree, tuple):
                return _OPERATIONS[tree[0]][1].format(*map(fold, tree[1]))
            if not isinstance(tree, Expression):
                return repr(tree)
            if tree.text in constants:  # A parameter may be a fraction.
                return f"({float(number_for(constants[tree.text]))!r})"
            return f"double({tree.in_cpp(constants)})"

        return fold(self.tree)


class CallVocabulary(Vocabulary):
    """Adds what only a call knows: `num_sms`, and `bias is None` for an optional tensor."""

    def __init__(
        self, names: Mapping[str, str], words: Collection[str], optional: Collection[str]
    ) -> None:
        self._optional = optional
        is_shadowed = NUM_SMS in map(str.lower, names)
        self.of_the_call = [*map(given_flag, optional), *[NUM_SMS] * (not is_shadowed)]
        super().__init__({**names, **{name: name for name in self.of_the_call}}, words)

    def read(self, entry: Entry) -> Expression:
        def as_flag(found: re.Match[str]) -> str:
            if found[1] not in self._optional:
                raise entry.error(f"{found[1]} is not a tensor with `optional: true`")
            return given_flag(found[1]) if found[2] else f"(not {given_flag(found[1])})"

        text = _PRESENCE.sub(as_flag, entry.text())
        return replace(super().read(replace(entry, value=text)), entry=entry)

    def read_value(self, entry: Entry) -> Expression:
        """Read an argument's value, which may be a real number."""
        text = " ".join(entry.text().split())
        if not _REAL_SYNTAX.search(text):
            return self.read(entry)
        leaves: list[Expression] = []

        def tree_of(node: ast.expr) -> _Tree:
            match node:
                case ast.Constant(value=float(number)) if math.isfinite(number):
                    return number
                case ast.Name(id="pi") if "pi" not in self._names:
                    return math.pi
                case ast.BinOp(left, op, right) if type(op) in _OPERATIONS:
                    return type(op), [tree_of(left), tree_of(right)]
                case ast.UnaryOp(ast.USub(), operand):
                    return ast.USub, [tree_of(operand)]
                case ast.Call(ast.Name(id=name), given, []) if (name, len(given)) in _OPERATIONS:
                    return (name, len(given)), [*map(tree_of, given)]
            leaves.append(self.read(replace(entry, value=ast.unparse(node))))
            return leaves[-1]

        try:
            root = ast.parse(text, mode="eval").body
            if isinstance(root, ast.Compare | ast.BoolOp):  # It may compare a fraction.
                return self.read(entry)
            tree = tree_of(root)
        except (SyntaxError, ValueError):
            raise entry.error(f"{text!r:.60} is not an expression") from None
        except (RecursionError, MemoryError):
            raise entry.error("the expression is too long") from None
        names = frozenset(name for leaf in leaves for name in leaf.names)
        return RealExpression(entry, text, names, tree=tree)
