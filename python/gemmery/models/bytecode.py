"""Reads what a `forward` does from its bytecode, without running any of it.

Only straight-line code that does nothing but call, add and multiply is understood. Any other
instruction, such as a branch, a `with` block, a store to an attribute or `+=`, ends the reading.
"""

import dis
import functools
import inspect
import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

# Python pushes a NULL beside each function that it calls. The stack here has no slot for that.
_IGNORED = ("RESUME", "NOP", "EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_OPERATORS = {"+": operator.add, "*": operator.mul}
# Instructions that only work out a value and name it. A statement that is run for its effect ends
# in another, as do a branch and a `with`.
_EVALUATING = (
    "LOAD_", "BUILD_", "BINARY_", "UNARY_", "CALL", "KW_NAMES", "LIST_", "DICT_", "UNPACK_", "SWAP",
    "STORE_FAST",
)  # fmt: skip
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class NotUnderstood(Exception):
    """The forward does something that a chain of steps cannot stand for."""


@dataclass(eq=False)
class Value:
    """A value that is known only at run time: an argument, or the result of a call."""

    function: Any = None
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)


@dataclass
class Program:
    """A forward's arguments without `self`, its calls in order, and its result."""

    arguments: list[Value]
    calls: list[Value] = field(default_factory=list)
    result: Any = None

    def call(self, function: Any, *arguments: Any) -> Value:
        self.calls.append(Value(function, arguments))
        return self.calls[-1]


@dataclass(frozen=True)
class Method:
    """A method of a run-time value, as in `x.chunk`."""

    owner: Value
    name: str


class Namespace:
    """A function's globals as attributes, sharing their dictionary so as to stay current."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


def name_of(function: Any) -> str:
    """Where a function was defined. Unlike `__qualname__`, this sees through `functools.wraps`."""
    if type(function) is FunctionType:
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    if type(function) is BuiltinFunctionType:
        return f"{function.__module__}.{function.__name__}"
    return ""


def forward_code(module: Any) -> CodeType | None:
    """The code of a module's forward, inside any decorators. A TorchScript module has none."""
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    return forward.__code__ if type(forward) is FunctionType else None


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Each instruction and its operand, in a form that is the same in every version of Python."""
    found: list[tuple[str, Any]] = []
    for each in dis.get_instructions(code):
        name = each.opname.replace("_BORROW", "").removesuffix("_CHECK")
        if name.count("_FAST") == 2:  # Python 3.13 joins two loads or stores of locals.
            first, second = name.replace("_FAST_", "_FAST ").split()
            found += [(first, each.argval[0]), (second, each.argval[1])]
        elif name == "KW_NAMES":
            found.append((name, code.co_consts[each.arg or 0]))
        elif name == "CALL_KW":
            found[-1:] = [("KW_NAMES", found[-1][1]), ("CALL", each.arg)]
        elif name not in _IGNORED:
            found.append((name, each.argrepr if name == "BINARY_OP" else each.argval))
    return found


def read_program(forward: Any, module: Any, attribute: Callable[[Any, str], Any]) -> Program:
    """Follows `forward(module, ...)`. `attribute(owner, name)` looks up attributes and globals."""
    if type(forward) is not FunctionType:
        raise NotUnderstood
    code = forward.__code__
    if code.co_exceptiontable or code.co_flags & _VARIADIC or code.co_kwonlyargcount:
        raise NotUnderstood
    if code.co_argcount < 2 or forward.__defaults__:
        raise NotUnderstood
    program = Program([Value() for _ in range(1, code.co_argcount)])
    variables = dict(zip(code.co_varnames, [module, *program.arguments], strict=False))
    stack: list[Any] = []
    keywords: tuple[str, ...] = ()
    for name, operand in _instructions(code):
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                stack.append(operand)
            case "LOAD_FAST" if operand in variables:
                stack.append(variables[operand])
            case "STORE_FAST":
                variables[operand] = stack.pop()
            case "LOAD_GLOBAL":
                stack.append(attribute(Namespace(forward), operand))
            case "LOAD_ATTR" | "LOAD_METHOD":
                owner = stack.pop()
                stack.append((Method if type(owner) is Value else attribute)(owner, operand))
            case "BINARY_OP" if operand in _OPERATORS:
                stack[-2:] = [program.call(_OPERATORS[operand], *stack[-2:])]
            case "UNPACK_SEQUENCE" if operand == 2:
                stack[-1:] = [program.call(operator.getitem, stack[-1], i) for i in (1, 0)]
            case "KW_NAMES":
                keywords = operand
            case "CALL":
                named = {keyword: stack.pop() for keyword in reversed(keywords)}
                count, keywords = 1 + operand - len(keywords), ()
                stack[-count:] = [program.call(*stack[-count:])]
                stack[-1].keywords = named
            case "RETURN_VALUE":
                program.result = stack.pop()
                return program
            case _:
                break
    raise NotUnderstood


def _may_write(name: str, operand: Any) -> bool:
    """Whether an instruction may branch, or be part of a write in place."""
    if name in _ATTRIBUTES:
        return bool(operand.endswith("_"))
    if name == "KW_NAMES":
        return "out" in operand or "inplace" in operand
    return not name.startswith(_EVALUATING) or (name == "BINARY_OP" and operand.endswith("="))


@functools.lru_cache(maxsize=1024)
def calls_on_one_input(code: CodeType, children: frozenset[str]) -> list[tuple[str, ...]]:
    """The runs of children that a forward calls on one variable, as in `self.q(x)`, `self.k(x)`.

    Between the calls of a run there is no branch, no write and no other use of the variable. A
    run's first child is called nowhere else, so the others are sure to follow it.
    """
    instructions, own = _instructions(code), code.co_varnames[:1]
    runs: list[list[str]] = []
    open_runs: dict[str, list[str]] = {}  # by their variable
    uses: Counter[str] = Counter()
    at = 0
    while at < len(instructions):
        match instructions[at : at + 4]:
            case [("LOAD_FAST", owner), (load, child), (after, x), last] if (
                owner in own and load in _ATTRIBUTES and child in children
            ):
                uses[child] += after not in _ATTRIBUTES
                if after == "LOAD_FAST" and last == ("CALL", 1):
                    if x not in open_runs or child in open_runs[x]:
                        runs.append([])
                        open_runs[x] = runs[-1]
                    open_runs[x].append(child)
                    at += 4
                    continue
        name, operand = instructions[at]
        if _may_write(name, operand):
            open_runs.clear()
        elif name.endswith("_FAST"):
            open_runs.pop(operand, None)
        at += 1
    counts = Counter(map(tuple, runs))
    return [run for run, count in counts.items() if len(run) > 1 and uses[run[0]] == count]


@functools.lru_cache(maxsize=1024)
def compares_types(code: CodeType) -> bool:
    """Whether the code has a test such as `type(layer) is nn.Linear`, which a subclass fails."""
    if any(compares_types(each) for each in code.co_consts if type(each) is CodeType):
        return True
    if {"type", "__class__"}.isdisjoint(code.co_names):
        return False
    lines: dict[Any, set[str]] = defaultdict(set)
    for each in dis.get_instructions(code):
        words = lines[each.positions and each.positions.lineno]
        if each.opname == "IS_OP":
            words.add("is")
        elif (each.opname, each.argval) in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")):
            words.add("type")
    return {"is", "type"} in lines.values()
