"""Reading a forward. Bytecode differs between versions of Python, and this needs no PyTorch."""

import pytest

from gemmery.models.bytecode import Method, NotUnderstood, read_program


def spelled(body):
    """The result of a forward with this body, as an expression."""
    scope = {}
    exec("def forward(self, x, y):\n    " + body.replace("\n", "\n    "), scope)
    program = read_program(
        scope["forward"],
        "self",
        lambda owner, name: f"{owner}.{name}" if type(owner) is str else name,
    )

    def spell(value):
        if value in program.arguments:
            return "xy"[program.arguments.index(value)]
        if type(value) is Method:
            return f"{spell(value.owner)}.{value.name}"
        if value not in program.calls:
            return getattr(value, "__name__", str(value))
        named = sorted(f"{name}={each}" for name, each in value.keywords.items())
        return f"{spell(value.function)}({', '.join([*map(spell, value.arguments), *named])})"

    return spell(program.result)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return F.silu(self.a(x)) * self.b(x)", "mul(F.silu(self.a(x)), self.b(x))"),
        ('"Text."\nx = self.a(x)\nx = act(x)\nreturn x + y', "add(act(self.a(x)), y)"),
        ("f = self.a\nreturn f(x, 1, p=2, q='r')", "self.a(x, 1, p=2, q=r)"),
        ("a, b = x.chunk(2, dim=-1)\nreturn b * a",
         "mul(getitem(x.chunk(2, dim=-1), 1), getitem(x.chunk(2, dim=-1), 0))"),
    ],
)  # fmt: skip
def test_straight_line_code_is_read(body, expected):
    assert spelled(body) == expected


@pytest.mark.parametrize(
    "body",
    [
        "return x if self.on else y",
        "return self.on and x",
        "x += y\nreturn x",
        "self.kept = x\nreturn x",
        "x[0] = y\nreturn x",
        "global kept\nkept = x\nreturn x",
        "self.a(x)\nreturn x",
        "assert self.on\nreturn x",
        "with self.mode:\n    return x",
        "try:\n    return self.a(x)\nexcept Exception:\n    return x",
        "for layer in self.layers:\n    x = layer(x)\nreturn x",
        "return self.a(*x)",
        "return self.a(lambda: x)",
        "yield x",
        "z = z + x\nreturn z",
    ],
)
def test_anything_else_is_not(body):
    with pytest.raises(NotUnderstood):
        spelled(body)
