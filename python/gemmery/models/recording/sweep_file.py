"""Writes a recording as a sweep file."""

import sys
from pathlib import Path

import yaml

from ...errors import InputError
from ...files import write_atomically
from .tally import Seen, Tally

_DESCRIPTION = "The products that a model ran, from gemmery.record."
_EXTENDS = "spaces/gemm.yaml"
_KEYS = {"format", "description", "extends", "dtype", "layout", "variant", "problems"}


def _as_text(sweep: object) -> str:
    return yaml.safe_dump(sweep, sort_keys=False, default_flow_style=None, width=sys.maxsize)


def _is_plain_recording(path: Path) -> bool:
    """Whether the file is a recording to which nobody has added a key, a problem or a comment."""
    try:
        sweep = yaml.safe_load(text := path.read_text(encoding="utf-8"))
        return (
            sweep.keys() == _KEYS
            and sweep["description"].startswith(_DESCRIPTION)
            and sweep["extends"] == _EXTENDS
            and all("count" in problem.keys() for problem in sweep["problems"])  # noqa: SIM118
            and text == _as_text(sweep)
        )
    except (AttributeError, TypeError, ValueError, yaml.YAMLError):
        return False


def check_destination(path: Path) -> None:
    """Refuses a path that cannot take a recording, or whose file holds someone's work."""
    if path.suffix.lower() not in (".yaml", ".yml") or path.is_dir():
        raise InputError(f"{path}: a recording is a YAML file, such as model.yaml")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {str(path.parent)!r}")
    if path.exists() and path.stat().st_size and not _is_plain_recording(path):
        raise InputError(
            f"{path} is not a recording, or has been edited since, so it was left as it is. "
            "Record to another file, or delete this one"
        )


def _problem(seen: Seen, tally: Tally) -> dict[str, object]:
    keys = {key: value for key, value in seen._asdict().items() if value and value != "none"}
    labels = {key: text for key, text in tally.labels[seen].items() if text}
    return {**labels, **keys, "variant": seen.variant, "count": tally.counts[seen]}


def write_sweep(path: Path, tally: Tally) -> None:
    left_out = ", ".join(f"{count} {kind}" for kind, count in tally.left_out.items())
    if not tally.counts:
        seen = f"it saw only these: {left_out}" if left_out else "it saw none at all"
        raise InputError(
            f"{path} was not written, since the recording has no product in bf16 or fp16; {seen}. "
            "Call the model inside the `with` block, in one of those types or under autocast"
        )
    variants = sorted({seen.variant for seen in tally.counts})
    note = f" These were left out: {left_out}." if left_out else ""
    sweep = {
        "format": 1,
        "description": _DESCRIPTION + note,
        "extends": _EXTENDS,
        "dtype": sorted({seen.dtype for seen in tally.counts}),
        "layout": sorted({seen.layout for seen in tally.counts}),
        "variant": [{} if name == "none" else {"layer": name} for name in variants],
        "problems": [_problem(seen, tally) for seen in tally.counts],
    }
    check_destination(path)  # The file may have changed while the model ran.
    write_atomically(path, _as_text(sweep))
