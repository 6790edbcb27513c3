"""Runs a node's step as an SCons action."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import SCons.Action
import SCons.Errors
from SCons.Script import GetOption

from gemmery import GemmeryError


@dataclass(frozen=True)
class Step:
    verb: str
    run: Callable[[], None]


def _execute(target: list[Any], source: list[Any], env: Any) -> Any:
    try:
        target[0].attributes.step.run()
    except (GemmeryError, OSError) as error:
        return SCons.Errors.BuildError(target[0], str(error), status=1, exitstatus=1)
    return 0


def _describe(target: list[Any], source: list[Any], env: Any) -> str | None:
    verb = target[0].attributes.step.verb
    return f"{verb} {target[0]}" if verb and GetOption("no_exec") else None


class StepAction(SCons.Action.FunctionAction):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(_execute, {"strfunction": _describe})

    def get_contents(self, target: Any, source: Any, env: Any) -> bytes:
        """Return a constant signature. Inputs are nodes, and hashing bytecode is slow."""
        return b"step"

    def __str__(self) -> str:
        return "step"
