"""Finds the parameter types of a C entry point, so that the C++ wrapper can check them.

C has no way to query them. So a first compile fails on purpose, and its errors name the types.
"""

import re

_PROBE = "GEMMERY_PROBE"
_ERROR = re.compile(r"^gemmery_probe_(\d+):[\d:]+ error: .*gemmery_probe.*['‘](.+)['’]\W?$", re.M)  # noqa: RUF001
_QUALIFIER = re.compile(r"\b(const|volatile|(__)?restrict(__)?|_Atomic|_Complex|complex)\b")
_BUILT_IN = re.compile(r"((void|bool|char|short|int|long|signed|unsigned|float|double)\b ?)+")
_SMALL_FLOATS = ("_Float16", "__fp16", "__bf16")


def with_probe(header: str) -> str | None:
    """Return the source for the probing compile, or None if the header wraps no C entry."""
    return _defining(header, {_PROBE: ""}) if f"#ifdef {_PROBE}\n" in header else None


def with_types(header: str, log: str) -> str:
    """Return the source for the real compile, with the types that the probe's log gives."""
    macros = {}
    for index, text in _ERROR.findall(log):
        if index != "0":
            macros[f"GEMMERY_C_TYPES_{index}"] = _in_cpp(text)
        elif parameters := _parameters(text):
            macros["GEMMERY_C_TYPES_0"] = ", ".join(map(_in_cpp, parameters))
            for position, each in enumerate(parameters, 1):
                if _in_cpp(each) == "gemmery::existing::Opaque*" and "__vector" not in each:
                    macros[f"GEMMERY_C_STRUCT_{position}"] = _base(each)
    return _defining(header, macros)


def _defining(header: str, macros: dict[str, str]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + header


def _parameters(function: str) -> list[str]:
    """Split the parameters of a type such as `int (*)(float *, int)`, if it has a prototype."""
    parameters, depth = [""], 0
    for character in function.partition("(*)(")[2]:
        depth += (character in "([") - (character in ")]")
        if depth < 0:
            break
        if character == "," and not depth:
            parameters.append("")
        else:
            parameters[-1] += character
    return [] if parameters[-1].strip() in ("", "...") else parameters


def _base(c_type: str) -> str:
    words = re.split(r"[*(\[]", _QUALIFIER.sub("", c_type))[0].split()
    return " ".join(words).replace("_Bool", "bool")


def _in_cpp(c_type: str) -> str:
    base, stars = _base(c_type), "*" * re.sub(r"\[.*\]", "", c_type).count("*")
    if _BUILT_IN.fullmatch(base):
        return base + stars
    if base in _SMALL_FLOATS:
        return f"gemmery::existing::{'Bfloat' if base == '__bf16' else 'Half'}{stars}"
    # Any other value type counts as an enum. If it is a struct, the C compiler reports that.
    return f"gemmery::existing::Opaque{stars}" if stars else "int"
