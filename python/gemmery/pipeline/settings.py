"""The variables of the command line."""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from gemmery.bench.method import INITS, TIMINGS, Inputs
from gemmery.errors import InputError, unknown
from gemmery.files import user_path
from gemmery.runtime.processor import INSTRUCTION_SETS
from gemmery.search.budget import Budget


def switch(text: str) -> bool:
    words = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
    if text.lower() not in words:
        raise ValueError("it must be 1 or 0")
    return words[text.lower()]


def number_from(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**32:
            raise ValueError(f"it must be a whole number from {least} to {2**32 - 1}")
        return int(text)

    return parse


def _above_zero(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < math.inf:
        raise ValueError("it must be a number above 0")
    return float(text)


def _one_of(words: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise ValueError(unknown("value", text, words))
        return text

    return parse


def _flags(text: str) -> tuple[str, ...]:
    flags = tuple(shlex.split(text))
    if not all(flag.isprintable() for flag in flags):
        raise ValueError("a flag holds a line break or another control character")
    return flags


def _folder(text: str) -> Path:
    path = user_path(text).resolve()
    if path.exists() and not path.is_dir():
        raise ValueError("it is not a folder")
    return path


class _AllVisible(tuple[int, ...]):
    """The default of devices=. Its one element is the device that decides the default arch."""


def _variable(default: Any, meaning: str, parse: Callable[[str], Any] = str) -> Any:
    return field(default=default, metadata={"meaning": meaning, "parse": parse})


@dataclass(frozen=True)
class Settings:
    sweep: str = _variable(
        "", "a name in configs/, or a YAML or JSON file; a comma list joins several"
    )
    arch: str = _variable(
        "", "sm_90a, sm_80, gfx942, cpu, ... (default: the visible GPU's, else cpu)"
    )
    isa: str = _variable("", f"for cpu: {', '.join(INSTRUCTION_SETS)} (default: the best here)")
    dtype: str = _variable(
        "", "fp16, bf16, fp8 or bf8, in place of the sweep's; may be a comma list"
    )
    layout: str = _variable("", "rcr, rrr, crr or ccr, likewise")
    problems: str = _variable("", "a CSV, JSON or YAML file, or MxNxK,MxNxK,...")
    only: str = _variable("*", "a glob on kernel names; may be a comma list")
    max_kernels: int | None = _variable(
        None, "the first N kernels in expansion order", number_from(1)
    )
    budget: Budget | None = _variable(
        None, "search within N kernels, or a time such as 10m, instead of sweeping", Budget.parse
    )
    build: Path = _variable(Path("build"), "the output folder (default: build)", _folder)
    cache: Path | None = _variable(None, "a folder of libraries shared between checkouts", _folder)
    devices: tuple[int, ...] = _variable(
        _AllVisible([0]),
        "GPU ids, among those visible (default: all)",
        lambda text: tuple(map(number_from(0), text.split(","))),
    )
    dask: str = _variable("", "a Dask scheduler's address: compile and measure on its workers")
    dask_unencrypted: bool = _variable(
        False, "1: let dask= reach another machine without TLS", switch
    )
    timeout: float = _variable(
        30.0, "seconds for one kernel on one problem (default: 30)", _above_zero
    )
    flags: tuple[str, ...] = _variable((), "extra compiler flags", _flags)
    debug: bool = _variable(
        False, "1: build with line information, in <build>/<arch>-debug", switch
    )
    init: str = _variable("random", "inputs: random, integers or identity", _one_of(INITS))
    seed: int = _variable(0, "the seed of the inputs and of a search (default: 0)", number_from(0))
    timing: str = _variable(
        "behind",
        "time each launch behind a small kernel, or chained back to back (default: behind)",
        _one_of(TIMINGS),
    )
    remeasure: bool = _variable(False, "1: measure the selection again", switch)
    verbose: bool = _variable(False, "1: print each compiler command", switch)
    release_name: str = _variable("", "the release's and the wheel's name")
    release_version: str = _variable("", "their version")
    against: str = _variable("", "earlier results (a CSV), or a build folder to time by turns")
    threshold: float = _variable(
        3.0, "the percentage by which `compare` lets a time grow (default: 3)", _above_zero
    )
    atomics: bool = _variable(False, "1: a release may use atomic split-K, whose bits vary", switch)
    batch_invariant: bool = _variable(
        False, "1: in a release, a row's bits never depend on M", switch
    )

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.init, self.seed, self.timing)

    @property
    def named_devices(self) -> tuple[int, ...]:
        """The devices that devices= names, or none if it was not given."""
        return () if isinstance(self.devices, _AllVisible) else self.devices

    @property
    def is_narrowed(self) -> bool:
        """Whether only some of the sweep's kernels may be selected."""
        return self.only != "*" or bool(self.max_kernels or self.budget)

    @property
    def sweep_overrides(self) -> dict[str, str]:
        keys = ("dtype", "layout", "problems", "release_name", "release_version")
        return {key: getattr(self, key) for key in keys if getattr(self, key)}


def parse_variable(name: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"{name}={text}: {error}") from None


def spell(name: str, value: object) -> str:
    """Format a variable's value as the command line takes it."""
    match value:
        case None:
            return ""
        case bool():
            return str(int(value))
        case float():
            return np.format_float_positional(value, trim="-")
        case tuple() | list() | range():
            words = [spell(name, each) for each in value]
            return shlex.join(words) if name == "flags" else ",".join(words)
        case Path() if value.is_relative_to(Path.cwd()):
            return str(value.relative_to(Path.cwd()))
    return str(value)


def read_settings(arguments: Mapping[str, str]) -> Settings:
    variables = {variable.name: variable for variable in fields(Settings)}
    values: dict[str, Any] = {"build": _folder("build")}
    for name, text in arguments.items():
        if name not in variables:
            raise InputError(unknown("variable", name, variables))
        if text:
            values[name] = parse_variable(name, text, variables[name].metadata["parse"])
    if {"dask", "devices"} <= values.keys():
        raise InputError(
            "devices= names this machine's GPUs, and dask= uses none of them; "
            "a worker offers its own with --resources GPU=N"
        )
    if {"budget", "max_kernels"} <= values.keys():
        raise InputError("budget= chooses the kernels itself, so it takes no max_kernels=")
    return Settings(**values)


def describe_variables() -> str:
    return "\n".join(f"  {v.name + '=':<18}{v.metadata['meaning']}" for v in fields(Settings))
