"""hipBLASLt: hipblaslt-bench's CSV and YAML, and the library's logs.

With HIPBLASLT_LOG_MASK=32 the library logs a hipblaslt-bench command for each call, and with 64 a
line of YAML for each problem. The benchmark prints a header above each row, among other text.
"""

import re
from collections.abc import Iterator, Sequence

from gemmery.contracts.problem_formats import Record, Translation, dtype_called
from gemmery.operations.gemm.shape_files import cells

_COMMAND = re.compile(r"hipblaslt-bench\b(?=.*\s(?:-[mnk]|--size[mnk])[\s=])(.*)", re.S)
_FLAG = re.compile(r"(?<!\S)--?([A-Za-z]\w*)(?:[\s=]+(?!--?[A-Za-z])(\S+))?")
_YAML_LINE = re.compile(r"\{\s*function:\s*matmul\b")
_YAML_PAIR = re.compile(r"(\w+):\s*([^,}\s]+)")
_HEADER = re.compile(r"\s*(\[\d+\]:?)?\s*(transA,transB,.*)")
_ROW = re.compile(r"\s*[NTC],[NTC],")
_BENCH_OUTPUT = re.compile(r"\s*(\[\d+\]:?transA,|Winner:|hipBLASLt version|Git Version)")
_LONG_FLAGS = {"sizem": "m", "sizen": "n", "sizek": "k", "r": "precision", "f": "function"}
_TYPE_FLAGS = frozenset(("d_type", "precision"))
_COMMAND_DEFAULTS = {"function": "matmul", "m": "128", "n": "128", "k": "128", "precision": "f16_r"}

# Beside transA, any of these tells its tables from one that a user wrote in row-major terms.
_MARKS = frozenset((
    "a_type", "d_type", "compute_type", "batch_count", "bias_vector", "grouped_gemm", "call_count",
    "lda", "hipblaslt-gflops",
))  # fmt: skip
_TRANSLATED = frozenset((
    "function", "transa", "transb", "precision", "a_type", "b_type", "c_type", "d_type",
    "bias_vector", "activation_type", "scalea", "scaleb", "grouped_gemm",
))  # fmt: skip
KEYS = _MARKS | _TRANSLATED
# These say how the call was timed or tuned, or belong to a feature that another key turns on.
_INERT = re.compile(
    r"hipblaslt-.*|cpu-.*|.*-(freq|mclk)|us|i|j|v|(cold_)?iters|call_count|rotating(_buffer)?|flush"
    r"|use_gpu_timer|(api|algo)_method|sou?lution_(index|name)|kernel_name|requested_solution"
    r"|print_kernel_info|verify|norm_error|[ar]tol|initialization|any_stride|workspace|device|wgm"
    r"|gcnarchname|cus|(scale|bias|aux)_type|bias_source|lde|stride_e"
)
_NEUTRAL = {"alpha": 1}  # Any other key is neutral at 0.
_SCALES = {"0": "none", "1": "tensor", "s": "tensor", "2": "rowcol", "v": "rowcol"}


def records(lines: Sequence[str]) -> list[tuple[int, Record]]:
    """A log's records. Logs repeat themselves, so each distinct line is parsed once."""
    first_numbers = {line: number for number, line in reversed(list(_joined(lines)))}
    parsed = ((n, _call(n, line, n == len(lines))) for line, n in first_numbers.items())
    calls = [(number, record) for number, record in parsed if record]
    return sorted([*calls, *printed_rows(lines)], key=lambda numbered: numbered[0])


def printed_rows(lines: Sequence[str]) -> list[tuple[int, Record]]:
    """The benchmark's output. A bare table has none, and is read as any other table is."""
    return list(_printed_rows(lines)) if any(map(_BENCH_OUTPUT.match, lines)) else []


def _joined(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Joins each line that ends in a backslash to the next, as a shell does."""
    pending: list[str] = []
    for number, line in enumerate(lines, start=1):
        pending.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\") or number == len(lines):
            yield number + 1 - len(pending), " ".join(pending)
            pending.clear()


def _call(number: int, line: str, is_last: bool) -> Record | None:
    if command := _COMMAND.search(line):
        flags = {name.lower(): value or "1" for name, value in _FLAG.findall(command[1])}
        record = {_LONG_FLAGS.get(name, name): value for name, value in flags.items()}
        # The library starts each command with --api_method, and gives its types near the end.
        if is_last and next(iter(record)) == "api_method" and not _TYPE_FLAGS & record.keys():
            raise ValueError(f"line {number}: the logged command is cut short")
        return _COMMAND_DEFAULTS | record
    if start := _YAML_LINE.search(line):
        if "}" not in line:
            raise ValueError(f"line {number}: the logged problem is cut short")
        return {key.lower(): value for key, value in _YAML_PAIR.findall(line, start.start())}
    return None


def _printed_rows(lines: Sequence[str]) -> Iterator[tuple[int, Record]]:
    keys: list[str] = []
    for number, line in enumerate(lines, start=1):
        if header := _HEADER.match(line):
            keys = [key.strip().lower() for key in header[2].split(",")]
        elif keys and _ROW.match(line):
            values = [value.strip() for value in line.split(",")]
            if len(values) < len(keys):
                raise ValueError(f"line {number}: it has fewer cells than its header")
            yield number, {key: value for key, value in zip(keys, values, strict=False) if value}


def wrote(record: Record) -> bool:
    if record.get("function") == "matmul" or record.get("a_type", "").endswith("_r"):
        return True
    return "transa" in record and not _MARKS.isdisjoint(record)


def translate(record: Record) -> Translation:
    # The oldest tables give only the output's type, which the inputs then share.
    shared = record.get("precision") or record.get("d_type", "")
    a_type = record.get("a_type", shared)
    b_type = record.get("b_type", shared if "precision" in record else a_type)
    needs = {
        "bias": "yes" if cells.switch(record.get("bias_vector")) else "no",
        "activation": record.get("activation_type", "none").lower().replace("swish", "silu"),
    }
    if output := record.get("d_type", shared):
        needs["output"] = dtype_called(output) or output
    if cells.number(record.get("batch_count", "1")) == 1:
        needs["batching"] = "none"
    obstacle = cells.blas_obstacle(record, a_type or "f16_r", b_type or "f16_r")
    if record.keys() & {"scalea", "scaleb"}:
        modes = [record.get(key, "0") for key in ("scalea", "scaleb")]
        # PyTorch writes the type of the scales where hipBLASLt writes their mode.
        scales = {"tensor or rowcol" if dtype_called(m) else _SCALES.get(m, "") for m in modes}
        if len(scales) > 1 or "" in scales:
            obstacle = f"no variant has scaleA {modes[0]} with scaleB {modes[1]}"
        needs["scales"] = min(scales)
    if cells.number(record.get("grouped_gemm")) or cells.switch(record.get("grouped_gemm")):
        obstacle = "the row is of a grouped GEMM, and does not give all the groups"
    given = {"layout": cells.blas_layout(record)} | ({"dtype": a_type} if a_type else {})
    return Translation(
        renamed=cells.BLAS_SIZES,
        given=given,
        settled=_TRANSLATED | cells.dense_keys(record) | _without_effect(record),
        needs=needs,
        obstacle=obstacle,
    )


def _without_effect(record: Record) -> set[str]:
    def is_neutral(key: str, value: str) -> bool:
        if key == "compute_type":
            return value in ("f32_r", "c_f32_r", "s")
        if key in ("m", "n", "k", "batch_count", "name", "group") or key.startswith("stride"):
            return False
        return value.lower() == "false" or cells.number(value) == _NEUTRAL.get(key, 0)

    return {key for key, value in record.items() if _INERT.fullmatch(key) or is_neutral(key, value)}
