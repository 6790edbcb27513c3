"""The base of the classes that give `Library` its methods, one class for each operation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..runtime.release import Release


class Caller:
    """What an operation's method may use of its library.

    torch.compile traces the methods, so they only list their arguments. The checks belong in the
    call's description, which `runtime.plans.describes` registers.
    """

    _release: Release
    # By a framework's type of array, a function that skips the host's work when a call is repeated.
    _repeaters: Mapping[type, Callable[..., Any]]

    def _call(
        self, name: str, arrays: Sequence[Any], written: Sequence[int], settings: tuple[Any, ...]
    ) -> list[Any]:
        """Makes the named call, and returns the arrays at the positions `written`."""
        raise NotImplementedError

    def _adapter_for(self, array: Any) -> Any:
        """The module that reads the arrays of this array's framework."""
        raise NotImplementedError
