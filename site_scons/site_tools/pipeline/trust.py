"""Keeps SCons from trusting a file that a killed build, a full disk or a bad cache left behind."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import SCons.Action
import SCons.CacheDir
import SCons.Node

from gemmery.files import write_atomically
from gemmery.progress import Progress
from gemmery.toolchains.sealing import read_sealed


def content_decider(progress: Progress) -> Callable[..., bool]:
    """By content, and also by the target's own: SCons writes its signatures only at the end of a
    run, so after `kill -9` they may describe an older file than the one that is there.
    """

    def changed(dependency: Any, target: Any, previous: Any, repo_node: Any = None) -> bool:
        if dependency.get_csig() != getattr(previous, "csig", None):
            return True
        # SCons also asks for --debug=explain, with no repo_node, and again after building.
        deciding = repo_node is not None and target.get_state() != SCons.Node.executed
        if not deciding or hasattr(target.attributes, "checked"):
            return False
        target.attributes.checked = True
        recorded = getattr(target.get_stored_info().ninfo, "csig", None)
        if target.get_csig() == recorded or not target.exists():
            return False
        if not target.noclean:  # those are shared, and change hands
            progress.note(f"{target} is not what the last finished build wrote; making it again")
        return True

    return changed


class LibraryCache(SCons.CacheDir.CacheDir):  # type: ignore[misc]
    """Holds libraries only, under a key of what was compiled and how, wherever that was.

    Entries are checked on the way out and written whole, so builds share it without a lock.
    """

    def __init__(self, path: str) -> None:
        super().__init__(None)
        self.path = path

    def cachepath(self, node: Any) -> tuple[str, str]:
        key = node.attributes.cache_key()
        return f"{self.path}/{key[:2]}", f"{self.path}/{key[:2]}/{key}"

    def _holds(self, node: Any) -> bool:
        return (
            hasattr(node.attributes, "cache_key")
            and self.is_enabled()
            and SCons.Action.execute_actions
        )

    def retrieve(self, node: Any) -> bool:
        entry = read_sealed(Path(self.cachepath(node)[1])) if self._holds(node) else None
        if entry is not None:
            write_atomically(Path(node.abspath), entry.content)
            node.attributes.steps.count(Path(node.abspath), "cached")
        return entry is not None

    def push(self, node: Any) -> None:
        if not self._holds(node) or self.is_readonly():
            return
        entry, library = Path(self.cachepath(node)[1]), read_sealed(Path(node.abspath))
        try:
            if library is not None and read_sealed(entry) is None:
                write_atomically(entry, library.content)
        except OSError as error:
            node.attributes.steps.progress.note_once(
                f"Cannot add to the cache {self.path}: {error.strerror}"
            )

    def push_if_forced(self, node: Any) -> None:
        """A shared cache also gets the libraries that were up to date already."""
        if self._holds(node) and node.attributes.steps.settings.cache is not None:
            self.push(node)

    def get_cachedir_csig(self, node: Any) -> None:
        return None
