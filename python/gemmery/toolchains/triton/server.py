"""The process that imports Triton and a user's file once, and forks to answer each request.

A request is a folder, which holds its question and receives its answer. It comes with a socket,
which gets the fork's output and closes when the fork ends, even by a crash.
"""

import ast
import hashlib
import importlib
import inspect
import io
import os
import pickle
import re
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource, make_backend
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.cache import triton_key

from gemmery.archs import ARCHS, Arch
from gemmery.errors import InputError, unknown
from gemmery.files import digest
from gemmery.plugins.reads import Origin, origin_of
from gemmery.runtime.dtypes import DTYPES
from gemmery.toolchains.nvcc import read_resources
from gemmery.toolchains.triton.messages import (
    ANSWER,
    QUESTION,
    Binary,
    Description,
    Number,
    Parameter,
    Tensor,
)
from gemmery.toolchains.triton.target import TargetGpu
from gemmery.toolchains.triton.tracing import Traced, TracedTensor, plain

_FEW_REGISTERS, _MOST_WARPS = 64, 16  # for a binary that assumes no alignment


def _imported(file: Path, entry: str) -> ModuleType:
    """Import a file by its full name if it is in a package, so that relative imports work."""
    root = file.parent
    while (root / "__init__.py").exists():
        root = root.parent
    if root != file.parent:
        sys.path.insert(0, str(root))
        name = ".".join(file.relative_to(root).with_suffix("").parts)
        return importlib.import_module(name.removesuffix(".__init__"))
    sys.path.append(str(root))
    module = sys.modules["gemmery_source"] = ModuleType("gemmery_source")
    module.__file__ = str(file)
    statements = ast.parse(file.read_bytes(), file).body
    futures = [each for each in statements if getattr(each, "module", "") == "__future__"]
    for statement in statements:
        try:
            exec(compile(ast.Module([*futures, statement], []), file, "exec"), vars(module))
        except Exception:
            # A script may go on to test or time its kernel, which cannot work without a GPU.
            if entry not in vars(module):
                raise
    return module


def _layers(function: Any) -> list[Any]:
    """List a function's decorators from the outside in, ending with its JITFunction if any."""
    if isinstance(function, triton.JITFunction):
        return [function]
    inner = isinstance(function, triton.KernelInterface) and _layers(getattr(function, "fn", None))
    return [function, *inner] if inner else []


class _Kernel:
    def __init__(self, file: Path, entry: str, arch: Arch) -> None:
        gpu = TargetGpu(arch)
        sys.meta_path.insert(0, gpu)
        triton.runtime.driver.set_active(gpu)
        self._target, self._backend = gpu.target, make_backend(gpu.target)
        self._module = _imported(file, entry)
        kernels = [name for name, value in vars(self._module).items() if _layers(value)]
        if entry not in kernels:
            raise InputError(f"in {file.name}, {unknown('@triton.jit function', entry, kernels)}")
        *layers, self._function = _layers(getattr(self._module, entry))
        self._is_gluon = getattr(self._function, "is_gluon", bool)()
        self._configs: list[Any] = next((x.configs for x in layers if isinstance(x, Autotuner)), [])
        self._heuristics = {
            k: f for x in layers if isinstance(x, Heuristics) for k, f in x.values.items()
        }
        self._objects: dict[str, Any] = {}  # the values that only a word can stand for

    def _word(self, value: Any) -> int | str:
        """Spell a constant as a sweep would."""
        value = value.value if isinstance(value, tl.constexpr) else value
        if isinstance(value, int):
            return value
        word = f"tl.{value.codegen_name()}" if isinstance(value, tl.dtype) else None
        word = word or str(getattr(value, "__name__", value))
        while self._objects.setdefault(word, value) not in (value,):
            word += "_"
        return word

    def _value(self, word: Any) -> Any:
        if not isinstance(word, str):
            return word
        if word in self._objects:
            return self._objects[word]
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(word)
        return getattr(tl, word[3:]) if word.startswith("tl.") else word

    def describe(self) -> Description:
        package = self._module.__name__.partition(".")[0]
        paths = {
            path
            for name, module in list(sys.modules.items())
            if (path := str(getattr(module, "__dict__", {}).get("__file__"))).startswith("/")
            and (name.partition(".")[0] == package or origin_of(path) == Origin.USER)
        }
        files = {path: hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in paths}
        options = vars(self._backend.parse_options({}))
        settings = triton._C.libtriton.get_cache_invalidating_env_vars()
        compiler = triton_key(), self._backend.hash(), settings, options["enable_fp_fusion"]
        parameters = [
            Parameter(
                each.name,
                each.is_constexpr,
                each.annotation_type,
                each.is_const,
                not each.do_not_specialize,
                not (each.do_not_specialize or each.do_not_specialize_on_alignment),
                None if each.default is inspect.Parameter.empty else self._word(each.default),
            )
            for each in self._function.params
        ]
        return Description(
            digest(compiler, self._function.cache_key, sorted(files.values()))[:32],
            files,
            parameters,
            [{k: self._word(x) for k, x in each.all_kwargs().items()} for each in self._configs],
            list(self._heuristics),
            list(options),
        )

    def trace(self, calls: list[dict[str, Any]], names: list[str]) -> list[Any]:
        """Run these heuristics on each call. Return their results and when those hold."""
        return [self._trace(call, names) for call in calls]

    def _trace(self, call: dict[str, Any], names: list[str]) -> Any:
        conditions: list[str] = []

        def traced(given: Any) -> Any:
            if isinstance(given, Number):
                return Traced(given.value, given.cpp, conditions) if given.varies else given.value
            if isinstance(given, Tensor):
                dtype = DTYPES[given.dtype]
                in_torch = getattr(sys.modules.get("torch"), dtype.framework_name, None)
                shape, strides = ([*map(traced, x)] for x in (given.shape, given.strides))
                return TracedTensor(in_torch or dtype.framework_name, dtype.bits, shape, strides)
            return self._value(given)

        arguments = {name: traced(given) for name, given in call.items()}
        for name in names:
            arguments[name] = plain(self._heuristics[name](arguments))
        return {name: self._word(arguments[name]) for name in names}, conditions

    def compile(
        self, variants: list[dict[str, Any]], tuned: Binary | None, debug: bool
    ) -> list[Binary | None]:
        """Compile each variant. One that no tuned problem needs is left out if it fails."""
        os.environ["TRITON_DISABLE_LINE_INFO"] = str(int(not debug))  # it holds the source's path
        triton.knobs.nvidia.dump_ptxas_log = True
        binaries: list[Binary | None] = []
        for variant in variants:
            for attempt in self._attempts(variant, tuned):
                try:
                    binaries.append(self._compile(variant, *attempt))
                    break
                except Exception as error:
                    if variant["is_tuned"]:
                        raise
                    cause = self.explain(error).partition("\n")[0].replace("error: ", "warning: ")
            else:
                binaries.append(None)
                print(f"{cause} (so calls unlike the tuned problems may be declined)")
        return binaries

    def _attempts(
        self, variant: dict[str, Any], tuned: Binary | None
    ) -> Iterator[tuple[dict[str, str], dict[str, int]]]:
        """Yield the types and the options to try for a variant, with the best first.

        With no aligned pointer, each element needs its own address and load. A config that already
        fills its registers would then spill, and take seconds to compile. More warps avoid both.
        """
        is_general = not (variant["is_tuned"] or variant["divisible"])
        sets_warps = self._is_gluon or "num_warps" in self._function.arg_names
        if is_general and tuned and self._target.backend == "cuda" and not sets_warps:
            warps = tuned.threads // self._target.warp_size
            factor = triton.next_power_of_2(triton.cdiv(tuned.registers, _FEW_REGISTERS))
            if (more := min(warps * factor, _MOST_WARPS)) > warps:
                yield variant["types"], {"num_warps": more}
        yield variant["types"], {}
        if variant["narrow_types"] != variant["types"]:
            yield variant["narrow_types"], {}

    def _compile(
        self, variant: dict[str, Any], types: dict[str, str], options: dict[str, int]
    ) -> Binary:
        names, source = self._function.arg_names, ASTSource
        values = {name: self._value(word) for name, word in variant["constants"].items()} | options
        if self._is_gluon:
            source = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
        aligned = {(names.index(n),): self._backend.parse_attr("D") for n in variant["divisible"]}
        with redirect_stdout(io.StringIO()) as log:
            compiled = triton.compile(
                source(
                    self._function,
                    {name: types.get(name, "constexpr") for name in names},
                    {name: value for name, value in values.items() if name in names},
                    aligned,
                ),
                self._target,
                vars(self._backend.parse_options({"debug": self._function.debug} | values)),
            )
        known, printed = compiled.metadata._asdict(), read_resources(log.getvalue())
        used = dict(
            re.findall(r"; (TotalNumVgprs|ScratchSize): (\d+)", compiled.asm.get("amdgcn", ""))
        )
        return Binary(
            compiled.kernel,
            known["name"],
            threads=known["num_warps"] * self._target.warp_size,
            shared_bytes=known["shared"],
            cluster=known["num_ctas"],
            scratch_bytes=known.get("global_scratch_size") or 0,
            tensor_memory=known.get("tmem_size") or 0,
            is_cooperative=known["launch_cooperative_grid"],
            overlaps_previous=known.get("launch_pdl", False),
            is_narrowed=types != variant["types"],
            registers=int(used.get("TotalNumVgprs", printed.registers or 0)),
            spill_bytes=int(used.get("ScratchSize", printed.spill_bytes or 0)),
            compiler_note=printed.compiler_note,
        )

    def explain(self, error: BaseException) -> str:
        """Describe an error as a compiler would, with its cause first."""
        place, cause = f"{self._module.__file__}", error
        while isinstance(cause, triton.CompilationError):
            place = self._place_of(cause) or place
            if cause.__cause__ is None:
                break
            cause = cause.__cause__
        said = str(getattr(cause, "error_message", None) or f"{type(cause).__name__}: {cause}")
        return f"{place}: error: {said.strip()}".replace("\n", "\n  ")

    @staticmethod
    def _place_of(error: Any) -> str | None:
        """Find the file and line of an error, which knows only its function's text."""
        modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
        for value in (value for names in modules for value in list(names.values())):
            if issubclass(type(value), triton.KernelInterface) and (layers := _layers(value)):
                function = layers[-1]
                if function.src == error.src and hasattr(error.node, "lineno"):
                    decorators = len(function.raw_src) - len(function.src.splitlines())
                    line = function.starting_line_number + decorators + error.node.lineno - 1
                    return f"{function.fn.__code__.co_filename}:{line}"
        return None


def _answer(kernel: _Kernel, folder: Path) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder)  # the build has its own cache
    method, arguments = pickle.loads((folder / QUESTION).read_bytes())
    try:
        (folder / ANSWER).write_bytes(pickle.dumps(getattr(kernel, method)(*arguments)))
    except Exception as error:
        print(kernel.explain(error))


def main(file: str, entry: str, arch: str, first_answer: str) -> None:
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        kernel = _Kernel(Path(file), entry, ARCHS[arch])
        Path(first_answer).write_bytes(pickle.dumps(kernel.describe()))
    except InputError as error:
        sys.exit(str(error))
    except Exception as error:
        sys.exit(f"{file}: {''.join(traceback.format_exception(error, limit=-1))}")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for output in (1, 2):  # closing them tells the build that the description is ready
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    while (request := socket.recv_fds(requests, 4096, 1))[0]:
        folder, (output,), *_ = request
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.dup2(output, 1)
                os.dup2(output, 2)
                _answer(kernel, Path(os.fsdecode(folder)))
            finally:
                os._exit(0)
        os.close(output)
    os.killpg(0, signal.SIGKILL)  # the build has ended, and this process leads its own group


if __name__ == "__main__":
    main(*sys.argv[1:])
