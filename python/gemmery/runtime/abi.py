"""The C ABI of gemmery.h, through ctypes."""

import ctypes
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_char, c_char_p, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from .dtypes import DTYPES
from .errors import DeviceError, GemmeryError, LoadError, OperandError, UnsupportedError

ABI_VERSION = 1
MOST_DIMENSIONS, AXES_IN_A_STRUCT = 6, 4
_ERRORS: dict[int, type[GemmeryError]] = {1: UnsupportedError, 2: OperandError, 3: DeviceError}


class View(NamedTuple):
    """An operand's address, type and geometry. Strides count elements."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


ABSENT = View(0, "uint8", (), ())  # stands for an optional operand that a call leaves out


class Choice(NamedTuple):
    """The kernel and the options that a library would run for a call."""

    kernel: str
    options: str
    workspace_bytes: int


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("extent", c_int64 * AXES_IN_A_STRUCT),
        ("stride", c_int64 * AXES_IN_A_STRUCT),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("operand_count", c_int32),
        ("operands", c_void_p),
        ("operation", c_char_p),
        ("args", c_void_p),
        ("kernel", c_char_p),
        ("options", c_char_p),
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("workspace_bytes", c_uint64),
    )


class _Choice(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("cost", c_float),
        ("kernel", c_char_p),
        ("workspace_bytes", c_uint64),
        ("options", c_char * 256),
    )


# The sizes of these structs in the first release, whose libraries take no others.
_FIRST_CALL_SIZE, _FIRST_CHOICE_SIZE = 72, 280
_SCALAR_TYPES = {"fp32": c_float, "fp64": ctypes.c_double, "int32": c_int32, "int64": c_int64}
SCALAR_DTYPES = tuple(_SCALAR_TYPES)


def stated_size(struct: ctypes.Structure, first_size: int) -> int:
    """The smallest size of the struct that holds every field that is set.

    Fields added since the struct had `first_size` default to zero. So an older library gets the
    size that it knows, unless the call needs a field that it lacks.
    """
    return ctypes.sizeof(struct) if any(bytes(struct)[first_size:]) else first_size


@functools.cache
def _arguments_type(scalars: tuple[tuple[str, str], ...]) -> type[ctypes.Structure]:
    fields = [("size", c_uint32), *((name, _SCALAR_TYPES[dtype]) for name, dtype in scalars)]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def declared_arguments(dtypes: Mapping[str, str], values: Mapping[str, float]) -> ctypes.Structure:
    """The argument struct of an operation that has these scalars, in this order."""
    struct = _arguments_type(tuple(dtypes.items()))
    return struct(ctypes.sizeof(struct), **values)


class Binary:
    """A shared library. Unloading is never safe, since a captured graph may hold its kernels."""

    def __init__(self, path: str) -> None:
        try:
            self.dll = dll = ctypes.CDLL(path)
            version = dll.gemmery_abi_version()
        except (OSError, AttributeError) as error:
            raise LoadError(f"load: {error}") from None
        if version != ABI_VERSION:
            raise LoadError(f"abi: the library has version {version}, and this is {ABI_VERSION}")
        for text in (dll.gemmery_kernel_name, dll.gemmery_kernel_traits, dll.gemmery_last_error):
            text.restype = c_char_p
        self.traits: dict[str, dict[str, Any]] = {
            dll.gemmery_kernel_name(i).decode(): json.loads(dll.gemmery_kernel_traits(i))
            for i in range(dll.gemmery_kernel_count())
        }
        self.arch: str = next(iter(self.traits.values()))["arch"]

    def error(self, status: int) -> GemmeryError:
        message = self.dll.gemmery_last_error().decode(errors="replace")
        return _ERRORS.get(status, GemmeryError)(message)


class PlannedCall:
    """A checked call, to run on any operands of the same geometry and alignment, by one thread."""

    def __init__(
        self,
        binary: Binary,
        operands: Sequence[View],
        arguments: ctypes.Structure | None = None,
        *,
        operation: str | None = None,
        kernel: str | None = None,
        options: str | None = None,
    ) -> None:
        if any(len(operand.shape) > MOST_DIMENSIONS for operand in operands):
            raise OperandError(f"rank: an operand has more than {MOST_DIMENSIONS} dimensions")
        self._binary, self.operation = binary, operation
        self._arguments = arguments  # the call holds only its address
        # The axes that do not fit an operand's struct go in a second list, after the first.
        tensors = (_Tensor * (2 * len(operands)))(
            *(
                _Tensor(o.address, DTYPES[o.dtype].code, len(o.shape), o.shape[at], o.strides[at])
                for at in (slice(AXES_IN_A_STRUCT), slice(AXES_IN_A_STRUCT, None))
                for o in operands
            )
        )
        self._tensors = tensors[: len(operands)]
        self._call = call = _Call(
            operand_count=len(operands),
            operands=ctypes.addressof(tensors),
            operation=None if operation is None else operation.encode(),
            args=None if arguments is None else ctypes.addressof(arguments),
            kernel=None if kernel is None else kernel.encode(),
            options=None if options is None else options.encode(),
        )
        call.size = stated_size(call, _FIRST_CALL_SIZE)
        self._requested = call.kernel, call.options
        self._choice = _Choice(size=stated_size(_Choice(), _FIRST_CHOICE_SIZE))
        self._reference = ctypes.byref(call)
        self._run = binary.dll.gemmery_run
        self.plan()

    def plan(self, threads: int | None = None) -> None:
        """Sizes the workspace. The first plan also chooses the kernel and its options.

        On the cpu the size depends on OpenMP's number of threads, which `threads` records.
        """
        call, choice = self._call, self._choice
        if status := self._binary.dll.gemmery_plan(self._reference, ctypes.byref(choice)):
            raise self._binary.error(status)
        self.threads = threads
        self.workspace_bytes = call.workspace_bytes = choice.workspace_bytes
        call.kernel, call.options = choice.kernel, choice.options

    def choose_again(self) -> None:
        """Lets the library choose the kernel afresh, after the call's arguments have changed."""
        self._call.kernel, self._call.options = self._requested
        self.plan(self.threads)

    @property
    def choice(self) -> Choice:
        choice = self._choice
        return Choice(choice.kernel.decode(), choice.options.decode(), choice.workspace_bytes)

    @property
    def cost(self) -> float:
        """The chosen kernel's own estimate of its time."""
        return float(self._choice.cost)

    def slots(self, fields: Iterable[str] = ()) -> list[c_void_p]:
        """Writable pointers: one for each operand, and then these fields of the arguments."""
        arguments: Any = self._arguments
        return [
            *(c_void_p.from_buffer(tensor) for tensor in self._tensors),
            *(c_void_p.from_buffer(arguments, getattr(type(arguments), f).offset) for f in fields),
        ]

    def run(self, addresses: Sequence[int], stream: int, workspace: int) -> None:
        for tensor, address in zip(self._tensors, addresses, strict=False):
            tensor.data = address
        self.launch(stream, workspace)

    def launch(self, stream: int, workspace: int) -> None:
        self._call.stream = stream
        self._call.workspace = workspace
        if status := self._run(self._reference):
            raise self._binary.error(status)

    def run_on_host_operands(self) -> None:
        if status := self._binary.dll.gemmery_run_host(self._reference):
            raise self._binary.error(status)
