"""What a sweep file can vary."""

from dataclasses import dataclass

Value = int | bool | str


@dataclass(frozen=True)
class Parameter:
    """A tunable value: one of `choices`, or if there are none, a positive integer or a word."""

    name: str
    default: Value | None = None
    choices: tuple[Value, ...] = ()
    words: tuple[str, ...] = ()
    most: int | None = None
    in_name: bool = True  # If False, each value but the default gets a folder of its own.
    synonyms: tuple[tuple[str, str], ...] = ()  # other spellings, each with its choice
