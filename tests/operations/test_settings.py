"""A size that no tensor reveals, from a declaration to its release."""

import numpy as np
import pytest

import gemmery

FAMILY = """
from gemmery.authoring import Family, Tensor, declare_operation

FAMILY = Family(
    operation=declare_operation(
        name="thin",
        dtypes=("fp32",),
        sizes=("length", "step"),
        settings={"step": 1},
        tensors=(Tensor("x", ("length",)), Tensor("y", ("ceil_div(length, step)",), role="out")),
        restrictions=("0 < step <= 8",),
        reference=lambda x, step: x[::step],
    ),
    archs=("cpu",),
    parameters=(),
    spell=lambda point: "plain",
)
"""
TEMPLATE = """{% extends "base.hpp.j2" %}
{% block body %}
struct Implementation {
  static gemmery::Status plan(const Arguments&, const gemmery::Call&, gemmery::Plan&) {
    return GEMMERY_OK;
  }
  static gemmery::Status run(const Arguments& a, const gemmery::Call&) {
    for (int64_t i = 0; i < a.y.extent[0]; ++i) *a.y.at(i) = *a.x.at(i * a.step);
    return GEMMERY_OK;
  }
};
{% endblock %}
"""


@pytest.mark.exhaustive
def test_a_setting_is_tuned_verified_and_passed_by_name(project):
    (folder := project.folder / "kernels/thin").mkdir()
    (folder / "family.py").write_text(FAMILY)
    (folder / "kernel.hpp.j2").write_text(TEMPLATE)
    project.write_sweep({"family": "thin"}, dtype="fp32", layout="r", problems="64,64x4")
    project.scons("package")
    assert [row["sizes"] for row in project.rows()] == ["64x1", "64x4"]
    library, x = gemmery.load(project.path("s/release")), np.arange(10, dtype=np.float32)
    for step in (3, 1):
        y = np.empty_like(x[::step])
        assert (library.run("thin", x, y, step=step) == x[::step]).all()
    with pytest.raises(gemmery.OperandError, match="must have 5"):
        library.run("thin", x, y, step=2)
    for step in (2, 5):
        assert library.run("thin", x, step=step).tolist() == x[::step].tolist()
