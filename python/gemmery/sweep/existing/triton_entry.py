"""Matches a kernel block with a @triton.jit function, and reads its autotuner as a space."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import InputError, NoKernels, unknown
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.arguments import Argument
from gemmery.sweep.existing.macros import Macro
from gemmery.sweep.existing.values import NUM_SMS
from gemmery.toolchains.triton.compiler import TritonProcess, triton_process

_NOT_FOR_TRITON = {
    "block": "Triton chooses the block; set `num_warps` under `parameters`",
    "shared_bytes": "Triton works that out itself",
    "cluster": "set `num_ctas` under `parameters`",
    "setup": "a release has no Python to run it with",
    "success": "a Triton kernel returns nothing",
}
_MOST_WITHOUT_DRAFTS = 16
_UNUSED_OPTIONS = {"num_ctas": 1}  # every config has these, and names need not show them


def start_triton(
    block: Entry, fields: Mapping[str, Entry], source: Path, arch: Arch
) -> TritonProcess:
    if arch.kind == "cpu":
        reason = (
            f"{source.name} is a Triton kernel, which runs only on a GPU. Pass a GPU's arch, as in "
            "arch=sm_90a, which compiles without one; or give the cpu a source of its own, as in "
            f"source: {{nvidia: {source.name}, cpu: {source.stem}.c}}"
        )
        raise NoKernels(str(fields["source"].error(reason)))
    for key in fields.keys() & _NOT_FOR_TRITON.keys():
        raise fields[key].error(_NOT_FOR_TRITON[key])
    if "grid" not in fields:
        raise block.error("the key 'grid' is missing")
    try:
        return triton_process(source, fields["entry"].text(), arch)
    except InputError as error:
        raise block.error(str(error)) from None


def with_configs(
    process: TritonProcess, stated: Sequence[Macro], arch: Arch
) -> tuple[list[Macro], list[Callable[..., str | None]]]:
    """Add the autotuner's keys that the sweep leaves out, with rules that keep to its configs."""
    configs, taken = process.description.configs, {macro.name for macro in stated}
    defaults = {p.name: p.default for p in process.description.parameters if p.default is not None}
    columns = {
        name: [each.get(name, defaults.get(name, "None")) for each in configs]
        for name in dict.fromkeys(name for each in configs for name in each)
    }
    columns = {
        name: column
        for name, column in columns.items()
        if name not in taken and set(column) != {_UNUSED_OPTIONS.get(name)}
    }
    added = [Macro(name, tuple(dict.fromkeys(column))) for name, column in columns.items()]

    def rule_for(count: int) -> Callable[..., str | None]:
        allowed = set(zip(*list(columns.values())[:count], strict=True))

        def autotuner(**point: object) -> str | None:
            return None if tuple(point.values()) in allowed else "no config has these values"

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        arguments = [inspect.Parameter(macro.key, kind) for macro in added[:count]]
        autotuner.__signature__ = inspect.Signature(arguments)  # type: ignore[attr-defined]
        return autotuner

    # A persistent kernel is right with any count, so one that is compiled in need not be exact.
    constexprs = (each.name for each in process.description.parameters if each.is_constexpr)
    counts = [name for name in constexprs if name.lower() == NUM_SMS]
    sms = [Macro(name, (arch.usual_sms,)) for name in counts if name not in {*taken, *columns}]
    # With a rule for each prefix, a search never walks the combinations that no config has.
    return [*added, *stated, *sms], [rule_for(count) for count in range(2, len(added) + 1)]


@dataclass(frozen=True)
class TritonEntry:
    """Says where each parameter of a @triton.jit function gets its value."""

    process: TritonProcess
    origin: Entry
    arguments: Mapping[str, Argument]
    sizes: Sequence[str]  # the constexprs that are named as sizes
    macros: Sequence[Macro]
    defaults: Mapping[str, int | str]
    heuristics: Sequence[str]

    @property
    def has_drafts(self) -> bool:
        """Whether there are so many configs that only winners should be compiled for any call."""
        configs = self.process.description.configs
        tuned, stated = 1, 1
        for macro in self.macros:
            if {each.get(macro.name) for each in configs} == set(macro.values[: len(configs) + 1]):
                tuned *= len(macro.values)
            else:
                stated *= len(macro.values)
        return min(tuned, len(configs) or 1) * stated > _MOST_WITHOUT_DRAFTS


def bind(
    process: TritonProcess,
    sweep: Mapping[str, Entry],
    arguments: Sequence[Argument],
    sizes: Sequence[str],
    macros: Sequence[Macro],
    in_expressions: Collection[str],
) -> TritonEntry:
    """Give the arguments to the function in order, or by name where it has such a constexpr."""
    described, fields = process.description, sweep["kernel"].fields()
    for each in arguments:
        if each.role in ("stream", "constant") or each.symbol:
            raise each.entry.error("a Triton kernel takes no stream and has no constant arrays")
    known = [*(each.name for each in described.parameters), *described.options]
    for macro in macros:
        if macro.name not in known and macro.key not in in_expressions:
            raise sweep.get("parameters", sweep["kernel"]).error(
                unknown("constexpr or option", macro.name, known)
            )
    tuned = {macro.name for macro in macros}
    heuristics = [name for name in described.heuristics if name not in tuned]
    free = [each for each in described.parameters if each.name not in {*tuned, *heuristics}]
    constexprs = {each.name for each in free if each.is_constexpr}
    bound = {a.name: a for a in arguments if a.name in constexprs and not a.is_pointer}
    in_order = [each for each in arguments if bound.get(each.name) is not each]
    places = [each for each in free if not each.is_constexpr]
    if len(in_order) > len(places) or any(each.default is None for each in places[len(in_order) :]):
        raise fields["arguments"].error(
            f"it lists {len(in_order)}, and besides its constexprs the entry takes "
            f"{len(places)}: {', '.join(each.name for each in places)}"
        )
    bound |= {place.name: each for place, each in zip(places, in_order, strict=False)}
    as_sizes = [name for name in sizes if name in constexprs and name not in bound]
    rest = [each for each in free if each.name not in {*bound, *as_sizes}]
    if missing := [each.name for each in rest if each.default is None]:
        raise sweep["kernel"].error(
            f"these constexprs have no value: {', '.join(missing)}. List them under `parameters`, "
            f"or for one that follows the sizes, add an argument {{name: {missing[0]}, value: ...}}"
        )
    for mistake in _type_mistakes(process, bound):
        raise mistake
    defaults = {each.name: each.default for each in rest if each.default is not None}
    passed = [macro for macro in macros if macro.name in known]
    return TritonEntry(process, fields["entry"], bound, as_sizes, passed, defaults, heuristics)


def _type_mistakes(process: TritonProcess, bound: Mapping[str, Argument]) -> Iterator[InputError]:
    for each in process.description.parameters:
        if (argument := bound.get(each.name)) and each.annotation and argument.role != "none":
            is_integer = each.annotation[0] in "iu"
            if (
                argument.is_pointer != each.annotation.startswith("*")
                or each.annotation in ("fp16", "bf16")
                or (is_integer and argument.dtype.startswith("fp"))
            ):
                yield argument.entry.error(
                    f"{argument.name} is {argument.description('its dtype')}, and cannot be passed "
                    f"as {each.name}, which is annotated as {each.annotation}"
                )
