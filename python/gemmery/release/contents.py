"""Generates the files of a release folder, and its manifest."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from gemmery import __version__
from gemmery.codegen.jinja import environment
from gemmery.contracts.cases import Case
from gemmery.release.identity import Identity
from gemmery.release.selection import Table
from gemmery.results.files import Row
from gemmery.runtime.abi import ABI_VERSION
from gemmery.runtime.elf import read_library
from gemmery.runtime.fingerprints import fingerprint
from gemmery.runtime.loader import RELEASE_FORMAT
from gemmery.runtime.requirements import Requirements

LICENSES = ("LICENSE", "NOTICE")


def render(template: str, **values: object) -> str:
    templates = environment(Path(__file__).parent / "templates")
    return templates.get_template(f"{template}.j2").render(**values)


def release_files(
    release: Identity,
    library: bytes,
    header: str,
    tables: Sequence[Table],
    provenance: Mapping[str, object],
    best_rows: Sequence[Row] = (),
) -> dict[str, bytes]:
    cmake = f"lib/cmake/{release.name}/{release.name}"
    nvcc = re.search(r"\bnvcc (\d+\.\d+)", str(provenance["compiler"]))
    requires = Requirements.of(read_library(library), cuda=nvcc[1] if nvcc else None)
    texts = {
        "LICENSE": Path(__file__).with_name("LICENSE").read_text(),
        "NOTICE": render("NOTICE", release=release, merged=False, **asdict(requires)),
        "include/gemmery.h": header,
        f"{cmake}Config.cmake": render("config.cmake", release=release),
        f"{cmake}ConfigVersion.cmake": render("version.cmake", release=release),
        f"lib/pkgconfig/{release.name}.pc": render("library.pc", release=release),
    }
    for operation in (table.operation for table in tables):
        if declarations := operation.signature.c_declarations():
            name = f"gemmery_{operation.name}"
            texts[f"include/{name}.h"] = render("operation.h", name=name, text=declarations)
    files = {release.library: library} | {name: text.encode() for name, text in texts.items()}
    manifest = {
        "format": RELEASE_FORMAT,
        "abi": ABI_VERSION,
        "name": release.name,
        "version": release.version,
        "gemmery": __version__,
        "library": release.library,
        **provenance,
        "requires": asdict(requires),
        "checksums": {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)},
        "fingerprint": fingerprint(library),
        "limits": {name: asdict(x) for table in tables for name, x in table.limits.items()},
        "choices": [choice for table in tables for choice in _choices(table, best_rows)],
    }
    return files | {"manifest.json": (json.dumps(manifest, indent=1) + "\n").encode()}


def _choices(table: Table, best_rows: Sequence[Row]) -> list[dict[str, object]]:
    kind = table.operation.name, table.dtype, table.layout
    baselines = {
        row["sizes"]: row["baseline_ms"]
        for row in best_rows
        if (row["operation"], row["dtype"], row["layout"]) == kind
    }

    # A model's layers need every shape, which a release of `kernel:` blocks alone may not take.
    may_decline = table.operation.needs_general_kernel(table.dtype) and not table.takes_any_shape

    def speedup(case: Case) -> float | None:
        """Compute the speedup anew, since the release's winner may differ from the sweep's."""
        timing = table.timings[case][table.winner(case)]
        try:
            return round(float(baselines[case.sizes]) / (timing.final_ms or timing.screen_ms), 4)
        except (KeyError, ValueError):  # no baseline ran
            return None

    return [
        {
            **case.by_name,
            "dtype": table.dtype,
            "layout": table.layout,
            "operation": table.operation.name,
            "sizes": case.sizes,
            **dict(zip(("kernel", "options"), table.winner(case), strict=True)),
            "speedup": speedup(case),
            **({"may_decline": True} if may_decline else {}),
            "measurements": [
                {"kernel": name, "options": options, **asdict(t)}
                for (name, options), t in timings.items()
            ],
        }
        for case, timings in table.timings.items()
    ]
