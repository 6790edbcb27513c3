"""The `gemmery` command."""

import argparse
import importlib
import sys
from pathlib import Path

from gemmery import __version__
from gemmery.commands.forks import shipped_families
from gemmery.commands.manual import PAGES, Page
from gemmery.commands.workspace import EXAMPLES, add_family, init_workspace
from gemmery.errors import InputError
from gemmery.runtime import GemmeryError

_FAILED_BUILD = 2  # the exit status of `scons`, which `gemmery compare` shares


class _Parser(argparse.ArgumentParser):
    """A parser that builds a command's list of variables only for `--help`."""

    page: Page | None = None

    def format_help(self) -> str:
        return super().format_help() + (f"\n{self.page.epilog()}\n" if self.page else "")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gemmery", description="Sweeps run through `scons`.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, example: str | None = None) -> _Parser:
        epilog = example and f"example: {example}"
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog)

    init = add("init", "make a workspace", "gemmery init my_kernels")
    init.add_argument("folder", type=Path, help="where to make it; it need not exist")
    new = add("new", "add a family of your own, and a sweep of it", "gemmery new mine")
    new.add_argument("name", help="the name of the family and of its sweep")
    new.add_argument(
        "--like",
        choices=(*EXAMPLES, *shipped_families()),
        default="gemm",
        help="the example to start from (default: gemm), or a shipped family to fork and race",
    )
    merge = add(
        "merge",
        "make one release and one wheel for several archs",
        "gemmery merge build/*/bf16_rcr/release --output merged",
    )
    merge.add_argument(
        "releases",
        nargs="+",
        type=Path,
        metavar="RELEASE",
        help="a release's folder, archive or wheel",
    )
    merge.add_argument(
        "--output", required=True, type=Path, metavar="DIR", help="gets release/ and dist/"
    )
    merge.add_argument("--name", default="", help="default: the releases' own, less the arch")
    merge.add_argument("--version", default="", help="default: the releases' own")
    export = add(
        "export",
        "lay a release out for Hugging Face's `kernels` package",
        "gemmery export build/sm_90a/bf16_rcr/release --format kernels --output my-kernels",
    )
    export.add_argument(
        "release", type=Path, metavar="RELEASE", help="a release's folder, archive or wheel"
    )
    export.add_argument("--format", choices=("kernels",), default="kernels", help="the layout")
    export.add_argument("--output", required=True, type=Path, metavar="DIR", help="gets build/")
    export.add_argument("--name", default="", help="default: the release's own")
    for name, page in PAGES.items():
        command = add(name, page.summary)
        command.page = page
        if name == "compare":
            command.add_argument(
                "old", metavar="OLD.csv", help="the earlier results, ours or Composable Kernel's"
            )
            command.add_argument("new", metavar="NEW.csv", help="the results to judge")
        command.add_argument(
            "words", nargs="*", default=[], metavar="VARIABLE=VALUE", help="see below"
        )
    return parser


def _variables(words: list[str]) -> dict[str, str]:
    if stray := [word for word in words if "=" not in word]:
        raise InputError(f"{stray[0]!r} is not VARIABLE=VALUE")
    return dict(word.split("=", 1) for word in words)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "init":
        init_workspace(arguments.folder)
        print(f"Made a workspace. In {arguments.folder}, run: scons sweep=bf16_rcr -j64")
        return 0
    if arguments.command == "new":
        add_family(Path(), arguments.name, arguments.like)
        print(f"Made kernels/{arguments.name}/ and its sweep. Run: scons sweep={arguments.name}")
        return 0
    # Every other command is the `main` of a module, which is imported on demand.
    command = importlib.import_module(f"gemmery.commands.{arguments.command}")
    if arguments.command == "merge":
        words = arguments.releases, arguments.output, arguments.name, arguments.version
        return int(command.main(*words))
    if arguments.command == "export":
        return int(command.main(arguments.release, arguments.output, arguments.name))
    files = (arguments.old, arguments.new) if arguments.command == "compare" else ()
    return int(command.main(*files, _variables(arguments.words)))


def main() -> None:
    arguments = _parser().parse_args()
    try:
        sys.exit(_run(arguments))
    except BrokenPipeError:  # as in `| head`
        sys.stderr.close()
        if arguments.command == "compare":
            sys.exit(_FAILED_BUILD)  # a truncated comparison must not count as a pass
    except (GemmeryError, OSError) as error:
        print(f"gemmery: {error}", file=sys.stderr)
        sys.exit(_FAILED_BUILD if arguments.command == "compare" else 1)
