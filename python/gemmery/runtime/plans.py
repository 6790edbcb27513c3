"""How a call reaches a kernel: it is described and planned once, and then only launched.

A call has a name, a flat sequence of arrays, the positions of those that it writes, and a tuple of
settings. An array may be None, and an output that is None is allocated. The call's *description*
is a function that checks the arrays' geometry and lists the C ABI's operands. Descriptions know no
framework, and also run on the symbolic sizes of PyTorch's fake tensors.
"""

import ctypes
import random
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .abi import Binary, PlannedCall, View
from .errors import OperandError

# A plan depends on these bits of each address, since a kernel may need aligned operands.
ALIGNMENT_BITS = 63
# A description sees the array at position i at the made-up address (i + 1) * _SPACING. So an
# operand's address says which array it lies in, and at what offset.
_SPACING = 1 << 46


class Call(NamedTuple):
    """A call in the C ABI's terms, as a description returns it."""

    operation: str
    operands: Sequence[View]
    arguments: ctypes.Structure | None = None
    kernel: str | None = None
    options: str | None = None
    pointers: Mapping[str, View] = {}  # the fields of `arguments` that hold an array's address
    write_scalars: Callable[[Sequence[Any]], None] | None = None  # checks and sets `arguments`


Kept = TypeVar("Kept")
Description = TypeVar("Description", bound=Callable[..., Call])
_descriptions: dict[str, Callable[..., Call]] = {}
# For each call that has scalars, the position of the first among its settings.
first_scalars: dict[str, int] = {}


def describes(name: str, first_scalar: int = 0) -> Callable[[Description], Description]:
    """Registers a call's description, a function of the binary, the `Arrays` and the settings.

    The settings from `first_scalar` on are scalars, whose values all share one plan. Exported
    programs store the name, the arrays' order and the settings, so those must not change.
    """

    def register(description: Description) -> Description:
        _descriptions[name] = description
        if first_scalar:
            first_scalars[name] = first_scalar
        return description

    return register


def _contiguous(position: int, dtype: str, shape: Sequence[int]) -> View:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return View((position + 1) * _SPACING, dtype, tuple(shape), tuple(strides))


class Arrays:
    """A call's arrays, as its description sees them."""

    takes_uint32 = False  # Otherwise such an array passes as int32, which has the same bits.

    def __init__(self, view: Callable[[str, Any, Any], View], arrays: Sequence[Any]) -> None:
        self._view, self._arrays = view, arrays
        self.addresses: dict[int, int] = {}
        self.copied: dict[int, tuple[tuple[int, ...], int]] = {}  # each shape and outer axis
        self.new: dict[int, tuple[View, bool]] = {}  # each with whether it starts as zeros

    def __len__(self) -> int:
        return len(self._arrays)

    def has(self, position: int) -> bool:
        return self._arrays[position] is not None

    def view(self, name: str, position: int) -> View:
        if not self.has(position):
            raise OperandError(f"type: {name} is None")
        view = self._view(name, self._arrays[position], self._arrays[0])
        if view.dtype == "uint32" and not self.takes_uint32:
            view = view._replace(dtype="int32")
        self.addresses[position] = view.address
        return view._replace(address=(position + 1) * _SPACING + (view.address & ALIGNMENT_BITS))

    def optional(self, name: str, position: int) -> View | None:
        return self.view(name, position) if self.has(position) else None

    def contiguous(
        self, position: int, shape: Sequence[int] | None = None, last_axis_first: bool = False
    ) -> View:
        """The view of a dense copy of an input, which each launch will make.

        The input is broadcast to `shape`. With `last_axis_first`, a matrix comes out column-major.
        """
        view = self.view(f"operand {position}", position)
        shape = tuple(view.shape if shape is None else shape)
        self.copied[position] = shape, -1 if last_axis_first else 0
        del self.addresses[position]
        if not last_axis_first:
            return _contiguous(position, view.dtype, shape)
        moved = _contiguous(position, view.dtype, (shape[-1], *shape[:-1]))
        return moved._replace(shape=shape, strides=(*moved.strides[1:], moved.strides[0]))

    def output(
        self, name: str, position: int, shape: Sequence[int], dtype: str, zeroed: bool = False
    ) -> View:
        """The view of the caller's output, which must have this shape, or else of a new array."""
        if not self.has(position):
            self.new[position] = _contiguous(position, dtype, shape), zeroed
            return self.new[position][0]
        view = self.view(name, position)
        if view.shape != tuple(shape):
            raise OperandError(f"shape: {name} is {view.shape}, and the result is {tuple(shape)}")
        return view

    def locate(self, view: View) -> tuple[int, int]:
        """The position of the array that holds the view, or -1, and the offset in bytes."""
        multiple, offset = divmod(view.address, _SPACING)
        return multiple - 1, offset - (self.addresses.get(multiple - 1, 0) & ALIGNMENT_BITS)


def describe(binary: Binary, name: str, arrays: Arrays, settings: Sequence[Any]) -> Call:
    if name not in _descriptions:
        raise OperandError(f"call: this Gemmery has no {name}; upgrade it")
    call = _descriptions[name](binary, arrays, *settings)
    for setting, text in (("kernel", call.kernel), ("options", call.options)):
        if not isinstance(text, str | None):
            raise OperandError(f"type: {setting} is a {type(text).__name__}, not a str")
    return call


class Plan:
    """A checked call, which one thread can launch on any arrays of the same geometry."""

    scalars: tuple[Any, ...] = ()  # their values for the next launch
    label = ""  # what a profiler calls its launches

    def __init__(
        self,
        adapter: Any,
        binary: Binary,
        name: str,
        given: Sequence[Any],
        written: Sequence[int],
        settings: Sequence[Any],
    ) -> None:
        arrays = Arrays(adapter.view, given)
        call = describe(binary, name, arrays, settings)
        views = [*call.operands, *call.pointers.values()]
        places = [arrays.locate(view) for view in views]
        # The real addresses let the library see which operands overlap.
        addresses = [
            arrays.addresses[position] + offset if position in arrays.addresses else view.address
            for view, (position, offset) in zip(views, places, strict=True)
        ]
        for field, address in zip(call.pointers, addresses[len(call.operands) :], strict=True):
            setattr(call.arguments, field, address)
        operands = [v._replace(address=a) for v, a in zip(call.operands, addresses, strict=False)]
        outputs = [given[position] for position in written if given[position] is not None]
        with adapter.planning_context(binary, given[0], outputs):
            self.call = PlannedCall(
                binary, operands, call.arguments,
                operation=call.operation, kernel=call.kernel, options=call.options,
            )  # fmt: skip
        self._write_scalars = call.write_scalars
        self._written_scalars: set[Hashable] = set()  # holds one tuple, which must be hashable
        self.slots = [
            (slot, position, offset)
            for slot, (position, offset) in zip(self.call.slots(call.pointers), places, strict=True)
            if position >= 0
        ]
        self.copied = [(position, *copy) for position, copy in arrays.copied.items()]
        self.new = [
            (position, view.shape, view.strides, adapter.framework_type(view.dtype), zeroed)
            for position, (view, zeroed) in arrays.new.items()
        ]

    def apply_scalars(self) -> None:
        """Puts `scalars` into the call's arguments, unless they are there already.

        A kernel's limits and its workspace may depend on a scalar, so the library is asked again.
        """
        try:
            if self.scalars in self._written_scalars:
                return
        except TypeError:  # A scalar is not a number, and writing it says which.
            pass
        assert self._write_scalars
        self._written_scalars.clear()
        self._write_scalars(self.scalars)
        self.call.choose_again()
        self._written_scalars.add(self.scalars)

    def point_at(self, addresses: Sequence[int]) -> None:
        for slot, position, offset in self.slots:
            slot.value = addresses[position] + offset


class PlanCache(threading.local):
    """Each thread's plans, for every library, framework and operation.

    A full cache drops a plan at random. A hit then costs no bookkeeping, and a loop over somewhat
    more shapes than fit still finds most of them, where dropping the oldest would find none.
    """

    capacity = 16384

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Any] = {}  # a plan, or what `pytorch.repeats` keeps
        self.last_launch: tuple[Plan, Sequence[int]] | None = None  # with its addresses
        self.is_labelled = False  # whether a profiler already has a name for the next launch
        self._keys: list[Hashable] = []
        self._random = random.Random(0)  # its own, so that the program's sequence is left alone

    def add(self, key: Hashable, plan: Kept) -> Kept:
        if key in self.by_key:
            pass
        elif len(self._keys) < self.capacity:
            self._keys.append(key)
        else:
            victim = self._random.randrange(len(self._keys))
            self.by_key.pop(self._keys[victim], None)
            self._keys[victim] = key
        self.by_key[key] = plan
        return plan


plans = PlanCache()


def call_on_arrays(
    adapter: Any,
    library: Any,
    name: str,
    arrays: Sequence[Any],
    written: Sequence[int],
    settings: tuple[Any, ...],
) -> list[Any]:
    """Makes a call on NumPy's or CuPy's arrays, and returns those that it wrote."""
    first, plan, split = arrays[0], None, first_scalars.get(name)
    try:
        geometries = [a if a is None else adapter.geometry(a) for a in arrays]
        key = (library, name, settings[:split], *geometries)
        plan = plans.by_key.get(key)
    except TypeError:  # An array or a setting is of the wrong kind, and planning says which.
        key = None
    if plan is None:
        plan = Plan(adapter, library._release.binary_for(first), name, arrays, written, settings)
        if key is not None:
            plans.add(key, plan)
    arrays = list(arrays)
    with adapter.on_device_of(first) as framework:
        for position, shape, outer_axis in plan.copied:
            whole = framework.broadcast_to(arrays[position], shape)
            arrays[position] = framework.moveaxis(whole, outer_axis, 0).copy(order="C")
        for position, shape, _, dtype, zeroed in plan.new:
            arrays[position] = (framework.zeros if zeroed else framework.empty)(shape, dtype)
        if split and (scalars := settings[split:]):
            plan.scalars = scalars
            plan.apply_scalars()
        plan.point_at([0 if array is None else adapter.address(array) for array in arrays])
        adapter.launch(plan)
    return [arrays[position] for position in written]
