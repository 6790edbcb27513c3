"""An import hook that lets a user's file import the modules beside it.

No folder is added to `sys.path`, so a user's `queue.py` cannot hide Python's from a library. Each
file gets its own modules, so two sweeps may each have a `helper.py`.
"""

import ast
import functools
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType

from gemmery.files import digest
from gemmery.plugins import reads
from gemmery.plugins.reads import Origin

OWN_FOLDER = "gemmery_folder"  # the package of a user's file, so that `from . import x` works
# These packages are not hashed, since a new version should not invalidate a reference.
_NUMERICAL = {"gemmery", "numpy", "ml_dtypes", "scipy", "torch", "cupy"}
# Files of these types are inputs of the compiler, which tracks them itself.
_COMPILERS_SUFFIXES = {
    ".h", ".hh", ".hpp", ".cuh", ".inc", ".inl", ".c", ".cc", ".cpp", ".cu", ".hip", ".j2", ".a",
    ".o", ".so",
}  # fmt: skip
_LONGEST_PATH = 250

_imported: set[str] = set()
search_path: list[str] = []  # all that `sys.path` has held while users' files ran


def compile_source(file: Path) -> CodeType:
    """Compile a file afresh. Cached bytecode would miss an edit that keeps its size and time."""
    reads.note_path(reads.FILE, file)
    return compile(file.read_bytes(), file, "exec", dont_inherit=True)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile_source(Path(self.path))


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        frame: FrameType | None = sys._getframe(1)
        while frame and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen")):
            frame = frame.f_back
        if frame is None or reads.origin_of_frame(frame) != Origin.USER:
            return None
        spec = _find(name, path, _root(reads.file_of(frame), frame.f_globals.get("__package__")))
        if spec is None or not _is_users(spec):
            return spec
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, str(spec.origin))
        elif spec.origin:  # compiled code, which cannot be imported twice
            reads.note_path(reads.FILE, spec.origin)
            return spec
        _imported.add(name)
        return spec


@functools.cache
def install() -> None:
    sys.meta_path.insert(0, _Finder())


def forget_users_modules() -> None:
    """Unload the user's modules, so that the next file imports its own afresh."""
    search_path.extend(folder for folder in dict.fromkeys(sys.path) if folder not in search_path)
    while _imported:
        sys.modules.pop(_imported.pop(), None)


def is_users(module: ModuleType) -> bool:
    file = str(vars(module).get("__file__"))
    is_numerical = module.__name__.partition(".")[0] in _NUMERICAL
    return file.endswith(".py") and reads.origin_of(file) == Origin.USER and not is_numerical


def _is_users(spec: ModuleSpec) -> bool:
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    is_numerical = spec.name.partition(".")[0] in _NUMERICAL
    return place.startswith("/") and reads.origin_of(place) == Origin.USER and not is_numerical


def _root(file: str, package: str | None) -> Path:
    """Return the folder that holds a file, or that holds its outermost package."""
    depth = sum(part not in ("", OWN_FOLDER) for part in (package or "").split("."))
    parents = Path(file).absolute().parents
    return parents[min(depth, len(parents) - 1)]


def _find(name: str, path: Sequence[str] | None, root: Path) -> ModuleSpec | None:
    """Look for an installed package, then for a module in `root`, then in the user's paths."""
    if name == OWN_FOLDER:
        own = ModuleSpec(name, None, is_package=True)
        own.submodule_search_locations = [str(root)]
        return own
    finders = (f for f in sys.meta_path if hasattr(f, "find_spec") and not isinstance(f, _Finder))
    usual = next(filter(None, (finder.find_spec(name, path, None) for finder in finders)), None)
    if path is not None or (usual and not _is_users(usual)):
        return usual
    beside = PathFinder.find_spec(name, [str(root)])
    if beside and beside.origin:
        return beside
    return usual or PathFinder.find_spec(name, [str(root), *search_path])


def note_mentions(first: Path) -> None:
    """Record the modules and files that a source names, even in functions that have not run.

    A string that names a file counts as a read, since native code opens files unobserved.
    """
    sources = [(first, first.absolute().parent)]
    for file, root in sources:
        try:
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
        except (OSError, SyntaxError, ValueError):  # the import itself will report the error
            continue
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                _note_data_file(node.value, file.parent)
            for spec, its_root in _imported_by(node, file, root):
                if not spec.has_location or spec.origin is None:
                    continue
                if _is_users(spec):
                    reads.note_path(reads.FILE, spec.origin)
                    if (source := (Path(spec.origin), its_root)) not in sources:
                        sources.append(source)
                elif "/site-packages/" in spec.origin or "/dist-packages/" in spec.origin:
                    reads.note_path(reads.FILE, spec.origin)
                    reads.note(f"package:{spec.name}", _package_state(spec.name, its_root))


def _note_data_file(text: str, folder: Path) -> None:
    is_name = len(text.encode(errors="replace")) < _LONGEST_PATH and text.isprintable()
    if is_name and Path(text).suffix and _COMPILERS_SUFFIXES.isdisjoint(Path(text).suffixes):
        for path in (folder / text, Path(text)):
            if reads.state_of(f"{reads.FILE}{path}") != reads.ABSENT:
                reads.note_path(reads.FILE, path)


def _imported_by(node: ast.AST, file: Path, root: Path) -> Iterator[tuple[ModuleSpec, Path]]:
    """Yield each module that an import statement runs, and the folder for that one's imports."""
    path = None
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        path = [str(file.absolute().parent.joinpath(*[".."] * (node.level - 1)))] * bool(node.level)
    else:
        return
    for first, *rest in (name.split(".") for name in names):
        if not path and (first in _NUMERICAL or first in sys.stdlib_module_names):
            continue
        loaded = None if path or first in _imported else sys.modules.get(first)
        spec = getattr(loaded, "__spec__", None) or _find(first, path or None, root)
        folders = list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        its_root = root if path or not folders else Path(folders[0]).parent
        while spec:
            yield spec, its_root
            if not rest or not spec.submodule_search_locations:
                break
            spec = PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations))


def _package_state(name: str, site_packages: Path) -> str:
    """Hash an installed package by the file hashes in its RECORD."""
    prefixes = f"{name}/", f"{name}."
    records = (record.read_text(errors="replace") for record in site_packages.glob("*/RECORD"))
    lines = (line for text in records if f"{name}/" in text for line in text.splitlines())
    return digest(sorted(line for line in lines if line.startswith(prefixes) and "=" in line))
