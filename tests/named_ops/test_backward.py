"""How a backward is matched with its forward, and how its reference is derived and checked."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from gemmery.archs import arch_named
from gemmery.contracts.checker import OperationError
from gemmery.errors import InputError
from gemmery.families import Families
from gemmery.sweep.sweeps import read_sweeps
from support import ROOT

pytestmark = pytest.mark.needs("torch")
CPU, GAIN = SimpleNamespace(kind="cpu"), {"name": "gain", "value": 1.0}
HEAD = """
import numpy as np
from gemmery.authoring import PyTorch
def forward(x, gain):
    {body}
def backward(dy, x, gain):
    return {gradient}
"""


def tensor(name, role="in", shape=("m", "n"), **more):
    return {"name": name, "role": role, "shape": shape, **more}


USUAL = [tensor("dy"), tensor("x"), tensor("dx", "out"), GAIN]


@pytest.fixture
def read(tmp_path):
    def read(body="return gain * x * x", gradient="", arguments=USUAL, more=""):
        (tmp_path / "k.c").write_text("void f(); void g();")
        (tmp_path / "r.py").write_text(HEAD.format(body=body, gradient=gradient) + more)
        backward = {"source": "k.c", "entry": "g", "arguments": arguments}
        backward |= {"reference": "r.py:backward"} if gradient else {}
        forward = {"source": "k.c", "entry": "f", "reference": "r.py:forward"}
        forward["arguments"] = [tensor("y", "out"), tensor("x"), GAIN]
        sweep = {"kernel": forward, "problems": "3x5", "backward": {"kernel": backward}}
        (path := tmp_path / "s.yaml").write_text(json.dumps(sweep))
        return read_sweeps(path, arch_named("cpu"), Families([ROOT / "kernels"]), {})[1]

    return read


def audit(sweep):
    [operation] = sweep.operations
    operation.checker.audit(CPU, operation.signature.case("fp32", "r", 3, 5), [], [])


@pytest.mark.parametrize(
    "body",
    [
        "e = np.exp(x - x.max(axis=1, keepdims=True)); return e / e.sum(axis=1, keepdims=True)",
        "return x - np.logaddexp.reduce(x * gain, axis=-1)[:, None]",
        "from scipy.special import erf; return x * (1 + erf(x / np.sqrt(2)))",
        "return np.where(np.tri(*x.shape, dtype=bool), x @ x.T @ x, 0) / np.linalg.norm(x)",
        "y = x.astype(np.float32); y *= gain; y[:, 0] = y[:, -1] ** 2; return np.maximum(y, 0)",
        "return np.einsum('ij,ij->ij', x, np.cumsum(x, axis=1)) * np.arange(x.shape[1])",
    ],
)
def test_a_numpy_reference_is_differentiated(read, body):
    audit(read(body))


def test_a_derived_reference_gives_the_gradient(read):
    x, dy = np.random.default_rng(0).standard_normal((2, 3, 5))
    for more in ("", "forward = PyTorch(forward)"):
        sweep = read(more=more)
        [operation], [problem] = sweep.operations, sweep.problems
        case = operation.signature.case("fp32", "r", *problem.extents)
        np.testing.assert_allclose(operation.checker.evaluate(CPU, case, [dy, x])[0], 2 * x * dy)


def test_a_stated_reference_must_be_the_forwards_gradient(read):
    audit(read(gradient="2 * gain * x * dy"))
    with pytest.raises(OperationError, match="dx is not the gradient of x in the reference of f"):
        audit(read(gradient="2.02 * gain * x * dy"))


def test_a_backward_must_take_each_scalar_that_it_depends_on(read):
    more = "backward = lambda dy, x: 2 * x * dy"
    with pytest.raises(OperationError, match="each scalar"):
        audit(read(gradient="0", arguments=USUAL[:3], more=more))


def test_a_reference_that_cannot_be_differentiated_says_what_to_do(read):
    with pytest.raises(OperationError, match=r"plain array.*a reference of its own"):
        audit(read("y = np.zeros(x.shape); y[:] = x; return y"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([tensor("dy"), tensor("z"), tensor("dx", "out")], "z matches nothing in f"),
        ([tensor("x"), tensor("dx", "out")], "reads no output's gradient"),
        ([tensor("dy"), tensor("dx", "out", ("n", "m"))], "dx must have the shape"),
        ([tensor("dy", dtype="fp64"), tensor("dx", "out")], "dy is fp64, and must be fp32"),
        ([tensor("dy"), tensor("x", "inout"), tensor("dx", "out")], "two gradients of x"),
        ([tensor("dy", shape=("a", "b")), tensor("dx", "out", ("a", "b"))], "unknown name 'a'"),
    ],
)
def test_a_mismatch_is_named(read, arguments, message):
    with pytest.raises(InputError, match=message):
        read(arguments=arguments)
