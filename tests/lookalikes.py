"""Blocks that look as if they could be fused, and changes that a fused block must notice."""

import functools
import sys
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import gemmery
from blocks import INNER, WIDE, Block, ready, tokens

ENABLED = True
activate = F.relu


class Plain(Block):
    """Every part of this one fuses."""

    def __init__(self):
        super().__init__(act=nn.GELU(), drop=nn.Dropout(), shrink=nn.Sigmoid())
        self.register_buffer("calls", torch.zeros(()))
        self.enabled, self.function = True, F.silu

    def forward(self, x):
        return self.drop(self.c(self.act(self.a(x)))) + x


class GatedByAttribute(Plain):
    def forward(self, x):
        return self.c(self.function(self.a(x)) * self.b(x))


class ByGlobal(Plain):
    def forward(self, x):
        return self.c(activate(self.a(x)))


class WithoutGradient(Plain):
    def forward(self, x):
        with torch.no_grad():
            hidden = self.act(self.a(x))
        return self.c(hidden)


class Decorated(Plain):
    @torch.no_grad()
    def forward(self, x):
        return self.c(self.act(self.a(x)))


class AddingInPlace(Plain):
    def forward(self, x):
        x += self.c(self.act(self.a(self.shrink(x))))
        return x


class RectifyingInPlace(Plain):
    def forward(self, x):
        return self.c(self.act(self.a(F.relu(x, inplace=True)))) + x


class Counting(Plain):
    def forward(self, x):
        self.calls.add_(1)
        return self.c(self.act(self.a(x)))


class CountingInProperty(Plain):
    @property
    def chosen(self):
        self.calls.add_(1)
        return self.act

    def forward(self, x):
        return self.c(self.chosen(self.a(x)))


class WithUnusedCall(Plain):
    def forward(self, x):
        _ = self.drop(x)
        return self.c(self.act(self.a(x)))


class Catching(Plain):
    def forward(self, x):
        try:
            return self.c(self.act(self.a(x)))
        except RuntimeError:
            return x


class OnAttribute(Plain):
    def forward(self, x):
        return self.c(self.act(self.a(x))) if self.enabled else -x


class OnGlobal(Plain):
    def forward(self, x):
        return self.c(self.act(self.a(x))) if ENABLED else -x


class OnMode(Plain):
    def forward(self, x):
        return self.c(self.act(self.a(x))) if not torch.is_grad_enabled() else -x


class OnArgument(Plain):
    def forward(self, x):
        return -x if isinstance(x, torch.Tensor) else self.c(self.act(self.a(x)))


class OnExactType(Plain):
    def forward(self, x):
        for layer in (self.a, self.c):
            x = layer(x).abs() if type(layer) is nn.Linear else layer(x)
        return x


class OnEqualType(Plain):
    def forward(self, x):
        for layer in (self.a, self.c):
            x = layer(x).abs() if type(layer) in {nn.Linear} else layer(x)
        return x


class Noisy(nn.Module):
    """A ReLU by its values, which also draws random numbers."""

    def forward(self, x):
        torch.rand(1)
        return F.relu(x)


class SometimesRectifying(nn.Module):
    def forward(self, x):
        return F.relu(x) if x.dtype == torch.float64 else x


class Doubled(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Registered(Plain):
    def __init_subclass__(cls):
        raise AssertionError("accelerate ran this class's code")


def around(activation, linear=nn.Linear):
    return nn.Sequential(linear(WIDE, INNER), activation, nn.Linear(INNER, WIDE))


BLOCKS = {
    **{
        cls.__name__: cls
        for cls in (
            WithoutGradient, Decorated, AddingInPlace, RectifyingInPlace, Counting,
            CountingInProperty, WithUnusedCall, Catching, OnAttribute, OnGlobal, OnMode,
            OnArgument, OnExactType, OnEqualType, Registered,
        )
    },
    "a noisy activation": lambda: around(Noisy()),
    "an activation that tests its input": lambda: around(SometimesRectifying()),
    "a layer with its own call": lambda: around(nn.ReLU(), Doubled),
}  # fmt: skip


def _negated(function):
    return functools.wraps(function)(lambda *given, **named: -function(*given, **named))


def _parametrize(block, patch):
    nn.utils.parametrize.register_parametrization(block.a, "weight", nn.Dropout())
    block.a.train()


def _prune(block, patch):
    from torch.nn.utils import prune

    prune.l1_unstructured(block.a, "weight", 0.5)


def _replace_with_function(block, patch):
    del block.act
    block.act = torch.tanh


def _zero_gradients(module, *gradients):
    return tuple(0 * each for each in gradients[0]) if isinstance(module, nn.Linear) else None


def _hook_all(register):
    def change(block, patch):
        name = register.removeprefix("register_module").replace("_full", "")
        patch.setattr(nn.modules.module, f"_global{name}s", OrderedDict())
        patch.setattr(nn.modules.module, "_global_is_full_backward_hook", True)
        getattr(nn.modules.module, register)(_zero_gradients)

    return change


def _parameter(*shape):
    return nn.Parameter(torch.linspace(-2, 2, torch.Size(shape).numel()).view(shape).bfloat16())


def _patched(owner, name):
    return lambda block, patch: patch.setattr(owner, name, _negated(getattr(owner, name)))


# Each is a block that fuses, and a change that takes the block and pytest's monkeypatch.
CHANGES = {
    "another activation": (Plain, lambda b, p: setattr(b, "act", nn.Tanh())),
    "a function for a module": (Plain, _replace_with_function),
    "an attribute that hides a module": (Plain, lambda b, p: vars(b).update(act=torch.tanh)),
    "a class attribute that hides one": (
        Plain, lambda b, p: p.setattr(Plain, "act", torch.tanh, raising=False)),
    "another function": (GatedByAttribute, lambda b, p: setattr(b, "function", torch.tanh)),
    "another global": (ByGlobal, lambda b, p: p.setattr(sys.modules[__name__], "activate", abs)),
    "a patched activation": (Plain, _patched(F, "gelu")),
    "a patched F.linear": (GatedByAttribute, _patched(F, "linear")),
    "a patched F.dropout": (Plain, _patched(F, "dropout")),
    "a patched Linear": (GatedByAttribute, _patched(nn.Linear, "forward")),
    "a patched GELU": (Plain, _patched(nn.GELU, "forward")),
    "a patched block": (Plain, lambda b, p: p.setattr(Plain, "forward", ByGlobal.forward)),
    "reloaded code": (
        Plain, lambda b, p: p.setattr(Plain.forward, "__code__", ByGlobal.forward.__code__)),
    "a layer's own forward": (Plain, lambda b, p: setattr(b.a, "forward", _negated(b.a.forward))),
    "a hook": (Plain, lambda b, p: b.act.register_forward_hook(lambda m, x, y: -y)),
    "a hook on gradients": (Plain, lambda b, p: b.c.register_full_backward_hook(_zero_gradients)),
    "a hook on all gradients": (Plain, _hook_all("register_module_full_backward_hook")),
    "dropout alone in training": (Plain, lambda b, p: b.drop.train()),
    "a parametrisation": (Plain, _parametrize),
    "pruning": (Plain, _prune),
    "a bias for the gate": (GatedByAttribute, lambda b, p: setattr(b.a, "bias", _parameter(INNER))),
    "a bias for the up": (GatedByAttribute, lambda b, p: setattr(b.b, "bias", _parameter(INNER))),
    "a bias for each row": (Plain, lambda b, p: setattr(b.a, "bias", _parameter(8, INNER))),
    "an up that broadcasts": (
        GatedByAttribute, lambda b, p: setattr(b.b, "weight", _parameter(1, WIDE))),
    "a longer Sequential": (lambda: around(nn.ReLU()), lambda b, p: b.insert(1, nn.Tanh())),
}  # fmt: skip


def effects_of(block, with_gradients):
    """All that a call leaves behind: its result, its input, buffers, gradients and random state."""
    torch.manual_seed(0)
    block.zero_grad()
    leaf = tokens(8).requires_grad_(with_gradients)
    with torch.set_grad_enabled(with_gradients):
        y = block(x := leaf.clone())
        if y.requires_grad:
            y.float().square().sum().backward()
    gradients = [each.grad for each in (leaf, *block.parameters())]
    return [y, x, *map(torch.clone, block.buffers()), *gradients, torch.rand(8)]


def assert_same_effects(model, original, name=""):
    for with_gradients in (False, False, True):  # The second call repeats the first's launches.
        pairs = (effects_of(each, with_gradients) for each in (model, original))
        for found, expected in zip(*pairs, strict=True):
            assert (found is None) == (expected is None), name
            if expected is not None:
                torch.testing.assert_close(
                    found,
                    expected,
                    rtol=0,
                    atol=2**-6 * float(expected.detach().abs().max()),
                    msg=name,
                )


def pair_of(make, library):
    model, original = ready(make()), ready(make())
    return model, original, gemmery.accelerate(model, library, everywhere=True)
