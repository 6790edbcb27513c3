"""PyTorch's TunableOp. Its files have no header, and a row starts with two signatures:

    GemmTunableOp_BFloat16_TN,tn_<m>_<n>_<k>_ld_<lda>_<ldb>_<ldc>

A file of results adds rows named Validator, and a solution and a time to each other row.
"""

import re
from collections.abc import Sequence

from gemmery.contracts.problem_formats import Record, Translation, dtype_called
from gemmery.operations.gemm.shape_files import cells

_ROW = re.compile(
    r'[\s"]*(?P<op>\w+TunableOp)_(?P<types>[\w:<>]+)_[NT]{2}[\s",;]*(?P<call>\w*)', re.I
)
_CALL = re.compile(
    r"(?P<transa>[nt])(?P<transb>[nt])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)"
    r"(_B_(?P<batch_count>\d+))?(_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?"
    r"(_rw_(?P<rowwise>[01]))?(_bias_(?P<bias_type>[a-z0-9]+))?(?P<suffix>_\w+)?",
    re.I,
)
_UNKNOWN_ROW = re.compile(r'[\s"]*(?!Validator)\w', re.I)
_TYPE = re.compile(r"float\d_\w+?(?=_|$)|[^_]+", re.I)  # such as Float8_e4m3fn, or Half
_PLAIN, _BIAS, _BATCHED, _SCALED = (
    f"{kind}tunableop" for kind in ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm")
)


def records(lines: Sequence[str]) -> list[tuple[int, Record]]:
    if not any(_ROW.match(line) for line in lines):
        return []
    found: list[tuple[int, Record]] = []
    for number, line in enumerate(lines, start=1):
        row = _ROW.match(line)
        if row and (call := _CALL.fullmatch(row["call"])):
            parts = {key: value for key, value in call.groupdict().items() if value}
            found.append((number, {"tunableop": row["op"], "types": row["types"], **parts}))
        elif row or _CALL.search(line) or (found and _UNKNOWN_ROW.match(line)):
            raise ValueError(f"line {number}: {line.strip()!r:.80} is not a row of TunableOp's")
    return found


def wrote(record: Record) -> bool:
    return record.keys() >= {"tunableop", "types"}


def translate(record: Record) -> Translation:
    op = record["tunableop"].lower()
    # A scaled GEMM has the types of A, B and the output. The others have one for all three.
    a_type, b_type, output, *_ = (_TYPE.findall(record["types"]) or [record["types"]]) * 3
    has_bias = op == _BIAS or record.get("bias_type", "None").lower() != "none"
    needs = {"bias": "yes" if has_bias else "no", "output": dtype_called(output) or output}
    if op != _BIAS:  # A bias GEMM's signature does not say whether an activation follows.
        needs["activation"] = "none"
    if op != _BATCHED or cells.number(record.get("batch_count")) == 1:
        needs["batching"] = "none"
    if op == _SCALED:
        needs["scales"] = {"0": "tensor", "1": "rowcol"}.get(
            record.get("rowwise", ""), "tensor or rowcol"
        )
    obstacle = cells.blas_obstacle(record, a_type, b_type)
    if op not in (_PLAIN, _BIAS, _BATCHED, _SCALED):
        obstacle = f"{record['tunableop']} is not known"
    used = {"tunableop", "types", "transa", "transb", "rowwise", "bias_type"}
    return Translation(
        renamed=cells.BLAS_SIZES,
        given={"dtype": a_type, "layout": cells.blas_layout(record)},
        settled=frozenset(used | cells.dense_keys(record)),
        needs=needs,
        obstacle=obstacle,
    )
