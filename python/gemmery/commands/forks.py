"""The files of a shipped family's fork, and a sweep that races it against the original."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gemmery.errors import InputError
from gemmery.locations import DATA, search_path

# Up to the opening quote of the first string in a family's `spell`.
_SPELLING = r'((?:def spell\(|spell=lambda )(?:[^"]|""".*?""")*"(?!"))'
# Several families share these kernels. A fork gets a copy, so that it can edit all of its own.
_SHARED_KERNELS = ("common/nvidia/sm90_gemm/", "common/gpu/tile_gemm/", "common/cpu/product/")


def shipped_families() -> list[str]:
    return sorted(file.parent.name for file in (DATA / "kernels").glob("*/family.py"))


def fork_files(workspace: Path, name: str, original: str) -> dict[str, str]:
    """Return the text of a fork's files, by their paths in the workspace."""
    roots = search_path(workspace, "kernels")
    folder = next(root / original for root in roots if (root / original / "family.py").exists())
    texts = {
        path.relative_to(folder).as_posix(): path.read_text()
        for path in sorted(folder.rglob("*.*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    for kernel in _SHARED_KERNELS:
        if not any(kernel in text for text in texts.values()):
            continue
        shared = {
            path.name: path.read_text()
            for root in roots[::-1]
            for path in (root / kernel).glob("*")
        }
        texts = {
            path: text.replace(f'"{kernel}', f'"{original}/')
            for path, text in (shared | texts).items()
        }
    # A release links both, and the linker keeps only one inline function of each name.
    namespaces = set(re.findall(r"^namespace gemmery::(\w+)", "\n".join(texts.values()), re.M))
    files = {}
    for path, text in texts.items():
        for namespace in namespaces:
            uses = rf"(?<=gemmery::){namespace}\b|(?<![\w.]){namespace}(?=::)"
            text = re.sub(uses, f"{name}_{namespace}", text)
        text = re.sub(rf'(#\s*include ["<]){original}/', rf"\g<1>{name}/", text)
        if path == "family.py":
            text = _with_own_names(
                text.replace(f"The {original} ", f"The {name} ", 1), name, folder
            )
        files[f"kernels/{name}/{path}"] = text
    return files | {f"configs/{name}.yaml": _race(workspace, name, original)}


def _with_own_names(text: str, name: str, folder: Path) -> str:
    pattern = f"{_SPELLING}(?:{folder.name}_)?"
    text, found = re.subn(pattern, rf"\g<1>{name}_", text, count=1, flags=re.DOTALL)
    if not found:
        raise InputError(f"{folder}/family.py has no string in a `spell` to put the new name in")
    return text


def _race(workspace: Path, name: str, original: str) -> str:
    """Write a sweep of both families, from the original's first space for each kind of device."""
    sweep, spaces = next(_sweeps_of(original))
    first: dict[str, dict[str, Any]] = {}
    for space in spaces:
        if isinstance(space.get("arch"), list):  # it leaves some GPUs to a faster family
            space["arch"] = "nvidia"
        space.pop("fallback", None)  # In a race, both run on every problem.
        first.setdefault(space.get("arch", ""), space | {"family": name})
    is_copied = (workspace / "configs" / sweep.name).exists()
    lines = [
        f"# Each space is there twice, so that {name} races {original}.",
        f"extends: {sweep.name if is_copied else json.dumps(str(sweep))}",
        "spaces:",
    ]
    for number, space in enumerate(first.values(), start=1):
        flow = yaml.safe_dump(space, default_flow_style=True, sort_keys=False, width=math.inf)
        lines += [f"  - &space_{number} {flow.strip()}"]
        lines += [f"  - {{<<: *space_{number}, family: {original}}}"]
    return "\n".join(lines) + "\n"


def _sweeps_of(family: str) -> Iterator[tuple[Path, list[dict[str, Any]]]]:
    configs = DATA / "configs"
    for sweep in (configs / "bf16_rcr.yaml", *sorted(configs.glob("*.yaml"))):
        path, document = sweep, yaml.safe_load(sweep.read_text())
        while "spaces" not in document and "extends" in document:
            path = path.parent / document["extends"]
            document = yaml.safe_load(path.read_text())
        if spaces := [s for s in document.get("spaces", ()) if s["family"] == family]:
            yield sweep, spaces
    raise InputError(f"no shipped sweep has the {family} family")
