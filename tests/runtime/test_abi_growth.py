"""A struct that starts with its size may be shorter or longer than a library knows it."""

import ctypes
from ctypes import byref, c_uint32, c_uint64

import numpy as np
import pytest

from gemmery.calls import gemm_abi
from gemmery.runtime import abi
from gemmery.runtime.numpy_arrays import view
from support import integers, product

INVALID, UNSUPPORTED = 2, 1


def grown(struct):
    return type("Grown", (struct,), {"_fields_": (("later", c_uint64),)})


@pytest.fixture
def multiply(cpu_build):
    """Gives the status, after checking the result of a call that succeeds."""
    binary = abi.Binary(str(*cpu_build.libraries("gemm_bf16_rcr_*")))
    a, b, c = integers((8, 16)), integers((8, 16), seed=1).T, integers((8, 8), seed=2)
    planned = abi.PlannedCall(binary, [view("", each, a) for each in (a, b, c)])

    def run(size=None, later=0, arguments=None, alpha=1):
        call = grown(abi._Call).from_buffer_copy(bytes(planned._call) + bytes(8))
        call.size, call.later = size or ctypes.sizeof(call), later
        call.args = arguments and ctypes.addressof(arguments)
        c[...] = np.nan
        status = binary.dll.gemmery_run_host(byref(call))
        assert status or np.array_equal(c, alpha * product(a, b))
        return status

    run.binary, run.call = binary, planned._call
    return run


def test_a_longer_call_is_taken_unless_its_new_field_is_set(multiply):
    assert multiply() == 0
    assert multiply(later=1) == UNSUPPORTED
    assert "byte 72 of the call is set" in str(multiply.binary.error(UNSUPPORTED))


def test_a_shorter_call_has_defaults_and_is_not_read_past_its_end(multiply):
    assert (
        multiply(size=abi._Call.args.offset, later=1, arguments=gemm_abi.gemm_arguments(5, 0)) == 0
    )
    assert multiply(size=8) == INVALID
    assert multiply(size=1 << 20) == INVALID


def test_arguments_of_any_length(multiply):
    short, long = gemm_abi.gemm_arguments(2, 7), grown(gemm_abi._VariantArguments)()
    short.size = gemm_abi._GemmArguments.beta.offset
    long.gemm.size, long.gemm.alpha = ctypes.sizeof(long), 2
    assert multiply(arguments=short, alpha=2) == multiply(arguments=long, alpha=2) == 0
    long.later = 1
    assert multiply(arguments=long) == UNSUPPORTED


@pytest.mark.parametrize("size", [abi._Choice.options.offset, ctypes.sizeof(grown(abi._Choice))])
def test_a_choice_is_filled_only_as_far_as_both_sides_know_it(multiply, size):
    choice = grown(abi._Choice)(size=size, options=b"kept", later=5)
    assert multiply.binary.dll.gemmery_plan(byref(multiply.call), byref(choice)) == 0
    assert (choice.kernel[:5], choice.later, choice.size) == (b"gemm_", 5, size)
    assert choice.options == (b"kept" if size < ctypes.sizeof(abi._Choice) else b"")


def test_the_loader_states_the_released_size_unless_a_later_field_is_set():
    """Libraries of the first release take exactly these sizes."""
    assert (abi._FIRST_CALL_SIZE, abi._FIRST_CHOICE_SIZE) == (72, 280)
    assert c_uint32.from_buffer(gemm_abi.variant_arguments()).value == 64
    assert abi.stated_size(grown(abi._Call)(), 72) == 72
    assert abi.stated_size(grown(abi._Call)(later=1), 72) == 80
