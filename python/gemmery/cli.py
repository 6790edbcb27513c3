"""The `gemmery` command."""

import argparse
import importlib
import sys
from pathlib import Path

from gemmery import __version__
from gemmery.commands.workspace import EXAMPLES, add_family, init_workspace
from gemmery.errors import InputError
from gemmery.runtime import GemmeryError

# Those that take VARIABLE=VALUE words. Each is a module's `main`, imported when it is named.
_COMMANDS = {
    "run": "run one kernel on one problem in this process; also takes options= and dump=",
    "inspect": "show kernels' resource use and disassembly",
    "why": "say why a point is rejected, as in: why family=hopper tile_m=128 tile_n=100",
    "selftest": "check the shipped kernels, or a sweep's, on this machine's device",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gemmery", description="Sweeps run through `scons`.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("init", help="make a workspace").add_argument("folder", type=Path)
    new = commands.add_parser("new", help="add a family of your own, and a sweep of it")
    new.add_argument("name")
    new.add_argument("--like", choices=EXAMPLES, default="gemm", help="the example to start from")
    for name, meaning in _COMMANDS.items():
        command = commands.add_parser(name, help=meaning, description=meaning)
        command.add_argument("words", nargs="*", metavar="VARIABLE=VALUE")
    return parser


def _variables(words: list[str]) -> dict[str, str]:
    if stray := [word for word in words if "=" not in word]:
        raise InputError(f"{stray[0]!r} is not VARIABLE=VALUE")
    return dict(word.split("=", 1) for word in words)


def main() -> None:
    arguments = _parser().parse_args()
    try:
        if arguments.command == "init":
            init_workspace(arguments.folder)
            print(f"Made a workspace. In {arguments.folder}, run: scons sweep=bf16_rcr -j64")
        elif arguments.command == "new":
            add_family(Path(), arguments.name, arguments.like)
            print(
                f"Made kernels/{arguments.name}/ and its sweep. Run: scons sweep={arguments.name}"
            )
        else:
            command = importlib.import_module(f"gemmery.commands.{arguments.command}")
            sys.exit(command.main(_variables(arguments.words)))
    except BrokenPipeError:  # as in `| head`
        sys.stderr.close()
    except (GemmeryError, OSError) as error:
        sys.exit(f"gemmery: {error}")
