"""Keeps SCons from trusting a file that is out of date, or that a killed build left behind."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import SCons.Node
import SCons.Script

from gemmery.progress import Progress

FILES_READ = "a file that the compiler read"  # one node stands for all of them


def is_edited_since_start(path: Path) -> bool:
    return bool(path.stat().st_ctime > SCons.Script.start_time)


def content_decider(progress: Progress) -> Callable[..., bool]:
    """Make a decider that compares the content of the sources, and of the target too.

    SCons writes signatures only at the end of a run, so after `kill -9` they may describe an older
    target than the one on disk.
    """

    def changed(dependency: Any, target: Any, previous: Any, repo_node: Any = None) -> bool:
        if dependency.get_csig() != getattr(previous, "csig", None):
            return True
        if getattr(dependency, "value", None) == FILES_READ and _read_changed_files(
            target, repo_node
        ):
            return True
        # SCons also calls this for --debug=explain, with no repo_node, and again after building.
        deciding = repo_node is not None and target.get_state() != SCons.Node.executed
        if not deciding or hasattr(target.attributes, "checked"):
            return False
        target.attributes.checked = True
        recorded = getattr(target.get_stored_info().ninfo, "csig", None)
        if target.get_csig() == recorded or not target.exists():
            return False
        if not target.noclean:  # NoClean files are shared between sweeps
            progress.note(f"{target} is not what the last finished build wrote; making it again")
        return True

    return changed


def _read_changed_files(target: Any, repo_node: Any) -> bool:
    if not hasattr(target.attributes, "changes") or target.get_state() == SCons.Node.executed:
        return False
    changes = target.attributes.changes()
    if changes and repo_node is None:  # --debug=explain is asking
        print(f"scons: `{target}' is out of date because `{os.path.relpath(changes[0])}' changed")
    return bool(changes)
