"""What a sweep file can vary."""

from dataclasses import dataclass

Value = int | bool | str


@dataclass(frozen=True)
class Parameter:
    """One of `choices` where there are any; else a positive whole number, or one of `words`."""

    name: str
    default: Value | None = None
    choices: tuple[Value, ...] = ()
    words: tuple[str, ...] = ()
    most: int | None = None
    in_name: bool = True  # if not, kernels with another value than the default get their own folder
    synonyms: tuple[tuple[str, str], ...] = ()  # other spellings, each with its choice
