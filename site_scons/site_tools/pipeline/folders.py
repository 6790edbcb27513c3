"""The lock and the SCons signatures of an arch's build folder."""

import atexit
import pickle
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import SCons.dblite
import SCons.Node
import SCons.SConsign

from gemmery.errors import BuildError
from gemmery.pipeline.steps import Steps


class BuildFolder:
    """An arch's build folder, whose signatures are kept apart from the SConstruct's own."""

    def __init__(self, steps: Steps, dry: bool) -> None:
        self.path = steps.selection.arch_folder
        self.journal_lock = threading.Lock()  # measuring and packaging both write the journal
        if not dry:
            self._take(steps)
        self.database: Any = {}  # a dry run must not create the file
        if self.path.exists():
            self.database = SCons.dblite.open(str(self.path / ".sconsign"), "c")
            SCons.SConsign.DB_sync_list.append(self.database)

    def _take(self, steps: Steps) -> None:
        """Lock the folder until the process ends, which is after SCons writes its signatures."""
        held = ExitStack()
        held.enter_context(steps.lock_build_folder())
        atexit.register(held.close)
        try:
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise BuildError(f"cannot write in {self.path}: {error.strerror}; see build=") from None
        for leftover in self.path.glob(f"*/.{'[0-9a-f]' * 16}.partial"):
            leftover.unlink()

    def adopt(self, node: Any) -> None:
        """Store a file's signature in this folder's database, if the file lies in this folder."""
        known = isinstance(node.dir._sconsign, _Signatures)
        if not known and Path(node.abspath).is_relative_to(self.path):
            node.dir._sconsign = _Signatures(node.dir, self.database)


_opened: dict[Path, BuildFolder] = {}


def build_folder(steps: Steps, dry: bool) -> BuildFolder:
    """Open a build folder once per process, which would otherwise wait for its own lock."""
    path = steps.selection.arch_folder
    if path not in _opened:
        _opened[path] = BuildFolder(steps, dry)
    return _opened[path]


def keep_no_signature(node: Any) -> None:
    """Store no signature for one of Gemmery's source files, which are hashed in every build."""
    if node.dir._sconsign is None:
        node.dir._sconsign = SCons.SConsign.Base()


class _Signatures(SCons.SConsign.Base):  # type: ignore[misc]
    """One directory's signatures in SCons's format. SCons's own class allows only one database."""

    def __init__(self, directory: Any, database: Any) -> None:
        super().__init__()
        self._key, self._database = directory.get_internal_path(), database
        try:
            self.entries = dict(pickle.loads(database[self._key]))
        except Exception:  # the entry is missing or damaged, so its files are rebuilt
            self.entries = {}
        for name, entry in self.entries.items():
            entry.convert_from_sconsign(directory, name)
            entry.ninfo.timestamp = None  # otherwise an edit with an old timestamp is missed
        SCons.SConsign.sig_files.append(self)

    def store_info(self, filename: str, node: Any) -> None:
        """Store a signature, and run a file's `when_current` callbacks if it was up to date."""
        super().store_info(filename, node)
        if node.get_state() == SCons.Node.up_to_date:
            for tell in vars(node.attributes).pop("when_current", ()):
                tell()

    def write(self, sync: int = 1) -> None:
        if self.dirty:
            self.merge()
            for entry in self.entries.values():
                entry.convert_to_sconsign()
            self._database[self._key] = pickle.dumps(self.entries)
