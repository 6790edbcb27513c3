"""The `--help` text of each command that takes VARIABLE=VALUE words."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

_SELECTING = ("sweep", "arch", "isa", "dtype", "layout", "only", "max_kernels")
_BUILDING = ("build", "cache", "flags", "debug", "verbose")
_NAME_WIDTH = 16


@dataclass(frozen=True)
class Page:
    summary: str
    shared: tuple[str, ...]  # the variables that it shares with `scons`
    example: str  # must work in a new workspace, with no GPU
    own: Mapping[str, str] = field(default_factory=dict)

    def epilog(self) -> str:
        from gemmery.pipeline.settings import Settings  # only `--help` should pay for this import

        meanings = {variable.name: variable.metadata["meaning"] for variable in fields(Settings)}
        listed = {name: meanings[name] for name in self.shared} | dict(self.own)
        lines = [f"  {name + '=':<{_NAME_WIDTH}}{meaning}" for name, meaning in listed.items()]
        return "\n".join(
            ["variables:", *lines, "", "example:", textwrap.indent(self.example, "  ")]
        )


PAGES = {
    "run": Page(
        "run one kernel on one problem in this process, for a profiler or a debugger",
        (*_SELECTING, "problems", "devices", "init", "seed", *_BUILDING),
        "gemmery run sweep=bf16_rcr arch=cpu max_kernels=1 problems=33x200x77",
        {
            "options": "the kernel's run-time options (default: the sweep's first setting)",
            "dump": "a folder for the inputs, the output and the reference, as .npz",
            "trial": "run trials instead: all, or one by the name that `all` prints",
            "repeat": "launch it this many more times, for a profiler; or repeat the trial",
        },
    ),
    "inspect": Page(
        "show kernels' resource use, and the disassembly of their own code",
        (*_SELECTING, *_BUILDING),
        "gemmery inspect sweep=bf16_rcr arch=cpu max_kernels=1",
        {"all": "1: the whole library, with Gemmery's wrapper and what the kernel never calls"},
    ),
    "why": Page(
        "say which rule rejects a point, or else what its kernel is named",
        ("arch", "isa"),
        "gemmery why family=hopper arch=sm_90a tile_m=128 tile_n=100",
        {
            "family": "the family's name",
            "dtype": "one of its operation's dtypes (default: the first)",
            "layout": "one of its layouts, likewise",
            "PARAMETER": "a value for any parameter of the family or of its variant",
        },
    ),
    "selftest": Page(
        "check the shipped kernels, or a sweep's, on this machine's device",
        (*_SELECTING, "devices", "timeout", *_BUILDING),
        "gemmery selftest sweep=bf16_rcr arch=cpu max_kernels=1",
    ),
    "compare": Page(
        "judge one results.csv against an earlier one, with no build",
        ("threshold", "only"),
        "scons sweep=bf16_rcr arch=cpu max_kernels=1 problems=64x64x64 bench\n"
        "cp build/cpu/bf16_rcr/results.csv old.csv\n"
        "gemmery compare old.csv build/cpu/bf16_rcr/results.csv markdown=compare.md",
        {"markdown": "a file for the verdicts, in a form that fits a pull request's comment"},
    ),
}
