"""Writes a recording as a sweep file."""

import sys
from pathlib import Path

import yaml

from ...errors import InputError
from ...files import write_atomically
from .tally import OtherSweep, Row, Seen, Tally

_DESCRIPTION = "The products that a model ran, from gemmery.record."
_EXTENDS = "spaces/gemm.yaml"
_OF_THE_FILE = ("format", "description", "also")
_KEYS = {"extends", "dtype", "variant", "problems"}  # The products' sweep has a layout too.


def _as_text(sweep: object) -> str:
    return yaml.safe_dump(sweep, sort_keys=False, default_flow_style=None, width=sys.maxsize)


def _is_as_recorded(sweep: Row) -> bool:
    return (
        sweep.keys() == _KEYS | ({"layout"} if sweep["extends"] == _EXTENDS else set())
        and all("count" in problem.keys() for problem in sweep["problems"])  # noqa: SIM118
    )


def _is_plain_recording(path: Path) -> bool:
    """Whether the file is a recording to which nobody has added a key, a problem or a comment."""
    try:
        sweep = yaml.safe_load(text := path.read_text(encoding="utf-8"))
        return (
            sweep["description"].startswith(_DESCRIPTION)
            and _is_as_recorded({key: x for key, x in sweep.items() if key not in _OF_THE_FILE})
            and all(map(_is_as_recorded, sweep.get("also", ())))
            and text == _as_text(sweep)
        )
    except (AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError):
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


def _products(tally: Tally) -> Row:
    variants = sorted({seen.variant for seen in tally.counts})
    return {
        "extends": _EXTENDS,
        "dtype": sorted({seen.dtype for seen in tally.counts}),
        "layout": sorted({seen.layout for seen in tally.counts}),
        "variant": [{} if name == "none" else {"layer": name} for name in variants],
        "problems": [_problem(seen, tally) for seen in tally.counts],
    }


def _other(extends: str, sweep: OtherSweep) -> Row:
    problems = list(sweep.problems.values())
    dtypes = sorted({problem["dtype"] for problem in problems})
    return {"extends": extends, "dtype": dtypes, "variant": sweep.variants, "problems": problems}


def write_sweep(path: Path, tally: Tally) -> None:
    left_out = ", ".join(f"{count} {kind}" for kind, count in tally.left_out.items())
    sweeps = [_products(tally)] if tally.counts else []
    sweeps += [_other(*each) for each in tally.others.items()]
    if not sweeps:
        seen = f"it saw only these: {left_out}" if left_out else "it saw none at all"
        raise InputError(
            f"{path} was not written, since the recording has no product in bf16 or fp16; {seen}. "
            "Call the model inside the `with` block, in one of those types or under autocast"
        )
    note = f" These were left out: {left_out}." if left_out else ""
    also = {"also": sweeps[1:]} if sweeps[1:] else {}
    check_destination(path)  # The file may have changed while the model ran.
    text = _as_text({"format": 1, "description": _DESCRIPTION + note, **sweeps[0], **also})
    write_atomically(path, text)
