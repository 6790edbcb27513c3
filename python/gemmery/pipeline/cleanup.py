"""Which files of a build folder are Gemmery's own, and so may be cleaned or replaced."""

import json
import re
from pathlib import Path

from gemmery.pipeline.comparison import races_file
from gemmery.pipeline.libraries import LOG, OBJECT, RECORD, WHOLE
from gemmery.pipeline.package import release_identity
from gemmery.pipeline.steps import Steps
from gemmery.release.archives import own_wheels
from gemmery.release.export import is_export
from gemmery.release.folders import own_files

_IN_A_SWEEPS_FOLDER = re.compile(
    r"report\.html|compare\.md|(dispatch|link)\.(deps|log)|passed-[\da-f]{12}"
    r"|packaged\.json|searches/[\da-f]{16}\.json"
)


def files_to_clean(steps: Steps) -> list[Path]:
    """List what `scons -c` removes. The journal and other versions' archives are kept."""
    selection, folder = steps.selection, steps.selection.folder
    results, identity = selection.result_files, release_identity(steps)
    found = [*folder.glob("*"), *folder.glob("searches/*")]
    return [
        *(
            selection.kernel_file(kernel, build + suffix)
            for kernel in selection.kernels
            for build in ("", WHOLE)
            for suffix in (".hpp", ".so", OBJECT, RECORD, LOG)
        ),
        *(selection.verifier.with_suffix(suffix) for suffix in (".so", RECORD, LOG)),
        *(results.results, results.best, results.run, races_file(steps)),
        *(path for path in found if _IN_A_SWEEPS_FOLDER.fullmatch(str(path.relative_to(folder)))),
        *sorted(own_files(folder / "release")),
        *filter(is_export, folder.glob("export/*")),
        folder / "dist" / identity.archive,
        *own_wheels(identity, folder / "dist"),
    ]


def is_foreign_compile_commands(path: Path) -> bool:
    """Whether another tool, such as CMake, wrote this compile_commands.json."""
    try:
        entries = json.loads(path.read_bytes())
        return path.is_symlink() or not all(
            "kernels" in Path(entry["directory"]).parts and entry["arguments"][-1] == entry["file"]
            for entry in entries
        )
    except (OSError, ValueError):  # the file is missing or truncated
        return False
    except (LookupError, TypeError):
        return True
