"""How the corpus describes a right kernel, and the mistakes that make wrong ones of it."""

import inspect
import json
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace

HEADERS = "".join(
    f"#include <{name}.h>\n" for name in ("float", "math", "stdint", "stdlib", "string")
)


def tensor(name, *shape, dtype="fp32", role="in", **keys):
    return {"name": name, "shape": list(shape), "dtype": dtype, "role": role, **keys}


def out(name, *shape, dtype="fp32"):
    return tensor(name, *shape, dtype=dtype, role="out")


def number(name, value):
    return {"name": name, "dtype": "int32" if isinstance(value, int) else "fp32", "value": value}


@dataclass(frozen=True)
class Case:
    """One `kernel:` block. The C function is named as the reference is."""

    name: str
    source: str
    arguments: list
    reference: Callable
    problem: dict
    witness: dict = field(default_factory=dict)
    mistakes: list = field(default_factory=list)

    def mistake(self, name, old, new, **witness):
        """Adds the wrong kernel that one edit makes.

        `witness` describes a call that shows the mistake: its sizes, its numbers, and values that
        are repeated to fill its inputs. The rest is the tuned problem, with random inputs.
        """
        assert self.source.count(old) == 1, (name, old)
        source, name = self.source.replace(old, new), f"{self.name}_{name}"
        self.mistakes.append(replace(self, name=name, source=source, witness=witness, mistakes=[]))

    def write(self, path):
        """Writes the source, the reference and a sweep that leaves each setting at its default."""
        entry, stem = self.reference.__name__, path.with_name(self.name)
        definition = inspect.getsource(self.reference)
        definition = definition[definition.index(f"def {entry}(") :]
        stem.with_suffix(".c").write_text(HEADERS + textwrap.dedent(self.source))
        stem.with_suffix(".py").write_text(f"import numpy as np\n\n\n{definition}")
        block = {
            "name": self.name,
            "source": f"{self.name}.c",
            "entry": entry,
            "arguments": self.arguments,
            "reference": f"{self.name}.py:{entry}",
        }
        sweep = {"kernel": block, "problems": [self.problem]}
        path.write_text(json.dumps(sweep))


def kernel(source, arguments, **problem):
    """Decorates a reference. The sizes follow the arguments, in the order of `problem`."""

    def case_of(reference):
        return Case(reference.__name__, source, [*arguments, *problem], reference, problem)

    return case_of
