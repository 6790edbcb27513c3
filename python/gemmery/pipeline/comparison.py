"""The `compare` step: this run's results against those that `against=` names."""

import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from gemmery.compare.timings import Timing, parse_timings
from gemmery.compare.turns import PairedSeries, Series, by_turns
from gemmery.compare.verdicts import Comparison, compare
from gemmery.errors import InputError
from gemmery.files import user_path, write_atomically
from gemmery.pipeline.steps import Steps


@dataclass(frozen=True)
class Earlier:
    path: Path
    content: bytes
    timings: list[Timing]
    is_rewritten: bool  # this run overwrites the file
    is_build: bool  # against= named a build folder, which has the libraries too

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


@functools.cache
def earlier_results(steps: Steps) -> Earlier:
    """Read the results that against= names, once, before this run can overwrite them."""
    against, results = steps.settings.against, steps.selection.result_files.results
    if not against:
        raise InputError("`compare` needs earlier results, as in against=old/results.csv")
    path = user_path(against).resolve()
    if is_build := path.is_dir():
        path = _results_in(path, steps)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"against={against}: {error.strerror}") from None
    timings = parse_timings(content, f"against={against}")
    return Earlier(path, content, timings, path == results.resolve(), is_build)


def _results_in(folder: Path, steps: Steps) -> Path:
    """Find results.csv in a build folder, an arch's folder or a sweep's folder."""
    results, against = steps.selection.result_files.results, steps.settings.against
    tails = [Path(*results.parts[-depth:]) for depth in (3, 2, 1)]
    found = next((folder / tail for tail in tails if (folder / tail).is_file()), None)
    if found is None:
        raise InputError(f"against={against}: it has no {tails[0]}; run the sweep there first")
    if found.resolve() == results.resolve():
        raise InputError(
            f"against={against}: this run replaces the libraries there; "
            "give it another build=, or name a copy of that folder"
        )
    return found


def keep_earlier_results(steps: Steps) -> None:
    """Back up results that this run overwrites. Backups are named by hash, so none is replaced."""
    earlier = earlier_results(steps)
    if earlier.is_rewritten:
        copy = steps.selection.folder / f"results-{earlier.sha256[:8]}.csv"
        write_atomically(copy, earlier.content)
        steps.progress.note(f"This run may rewrite {steps.settings.against}; a copy is {copy}")


def races_file(steps: Steps) -> Path:
    return steps.selection.folder / "races.json"


@functools.cache
def comparison_of(steps: Steps) -> Comparison:
    if not earlier_results(steps).is_build:
        return stored_comparison(steps)
    races = {
        key: PairedSeries(**{side: series and Series(**series) for side, series in race.items()})
        for key, race in json.loads(races_file(steps).read_bytes()).items()
    }
    return by_turns(stored_comparison(steps), races)


def stored_comparison(steps: Steps) -> Comparison:
    """Compare the two result files. Against a build, times are left to `race_winners`."""
    settings, results = steps.settings, steps.selection.result_files.results
    earlier, after = earlier_results(steps), parse_timings(results.read_bytes(), str(results))
    options = settings.against, settings.threshold, settings.is_narrowed, earlier.is_build
    return compare(earlier.timings, after, *options)
