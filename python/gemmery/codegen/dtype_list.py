"""Rewrites the dtype list in gemmery.h. Run this module after editing runtime/dtypes.py."""

import re

from gemmery.locations import DATA
from gemmery.runtime.dtypes import DTYPES

HEADER = DATA / "kernels/common/gemmery.h"


def with_current_list(header: str) -> str:
    rows = (
        f'  X(GEMMERY_{name.upper()}, {dtype.code}, {name.capitalize()}, "{name}", {dtype.bits}, '
        f"{dtype.storage})"
        for name, dtype in DTYPES.items()
    )
    macro = " \\\n".join(["#define GEMMERY_DTYPES(X)", *rows])
    return re.sub(r"#define GEMMERY_DTYPES(.*\\\n)*.*", lambda _: macro, header)


if __name__ == "__main__":
    HEADER.write_text(with_current_list(HEADER.read_text()))
