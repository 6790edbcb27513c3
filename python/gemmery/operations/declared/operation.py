"""`declare_operation`, and the operation that it makes."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmery.archs import KINDS
from gemmery.contracts.cases import Case
from gemmery.contracts.device import Device
from gemmery.contracts.operands import EXTREMES, Array
from gemmery.contracts.operation import Baseline, Launch, Operation
from gemmery.contracts.signature import Scalar
from gemmery.errors import InputError
from gemmery.operations.declared.checker import DeclaredChecker, Tolerances
from gemmery.operations.declared.functions import PyTorch, bound
from gemmery.operations.declared.mistakes import mistakes_in
from gemmery.operations.declared.signature import NO_DEFAULT, DeclaredSignature
from gemmery.operations.declared.tensors import Tensor
from gemmery.operations.pytorch import (
    fastest,
    pytorch_launch,
    pytorch_name,
    pytorch_tensor,
)
from gemmery.runtime.abi import View

SOURCE_FILES: tuple[str, ...] = (
    "operations/declared/*.py",
    "operations/pytorch.py",
    "calls/expressions.py",
)


@dataclass(eq=False)
class Declared(Operation):
    name: str
    dtypes: tuple[str, ...]
    _checker: DeclaredChecker
    _flops: Callable[..., int] | None
    _baseline: Callable[..., Any] | tuple[PyTorch, ...] | None
    source_files: tuple[str, ...] = ()
    vendors: Mapping[str, Baseline] | None = None  # libraries to race, if `_baseline` is None
    _bytes_moved: Callable[..., int] | None = None

    @property
    def signature(self) -> DeclaredSignature:
        return self._checker.signature

    @property
    def checker(self) -> DeclaredChecker:
        return self._checker

    def flops(self, case: Case) -> int:
        return int(bound(self._flops, self.checker.arguments(case, ()))()) if self._flops else 0

    def bytes_moved(self, case: Case) -> int:
        if self._bytes_moved is None:
            return super().bytes_moved(case)
        return int(bound(self._bytes_moved, self.checker.arguments(case, ()))())

    def least_bytes_moved(self, case: Case) -> int:
        """Unless its author counted, a kernel may read little of an input, as a gather does."""
        if self._bytes_moved:
            return self.bytes_moved(case)
        return sum(each.bytes for each in self.signature.operands(case) if not each.is_read)

    @property
    def baselines(self) -> Mapping[str, Baseline]:
        if isinstance(self._baseline, tuple):
            return dict.fromkeys(KINDS, Baseline(pytorch_name, self._pytorch_launcher))
        if self._baseline is None:
            return self.vendors or {}
        return {"cpu": Baseline(lambda: f"NumPy {np.__version__}", self._numpy_launcher)}

    def _launch(
        self,
        function: Callable[..., Any],
        case: Case,
        sets: Sequence[Sequence[View]],
        array_of: Callable[[View], object],
    ) -> Launch:
        read = [i for i, tensor in enumerate(self.signature.present(case)) if tensor.role != "out"]
        arrays = {view: array_of(view) for view in {views[i] for views in sets for i in read}}
        calls = [
            bound(function, self.checker.arguments(case, [arrays[views[i]] for i in read]))
            for views in sets
        ]
        return lambda index: calls[index]()

    def _numpy_launcher(self, device: Device, case: Case, sets: Sequence[Sequence[View]]) -> Launch:
        assert callable(self._baseline)
        return self._launch(self._baseline, case, sets, device.read)

    def _pytorch_launcher(
        self, device: Device, case: Case, sets: Sequence[Sequence[View]]
    ) -> Launch:
        assert isinstance(self._baseline, tuple)
        tensor_of = functools.cache(functools.partial(pytorch_tensor, device))
        launches = [
            pytorch_launch(device, functools.partial(self._launch, f, case, sets, tensor_of))
            for f in (each.function for each in self._baseline)
        ]
        return launches[0] if len(launches) == 1 else fastest(device, launches, len(sets))


def declare_operation(
    *,
    name: str,
    dtypes: Sequence[str],
    sizes: Sequence[str],
    tensors: Sequence[Tensor],
    reference: Callable[..., Any] | PyTorch,
    scalars: Sequence[Scalar] = (),
    settings: Mapping[str, int] | None = None,
    restrictions: Sequence[str] = (),
    tolerance: Tolerances | Callable[..., Tolerances] | None = None,
    hard_inputs: Sequence[Callable[..., Mapping[str, Array]]] = (),
    extremes: Sequence[str] = EXTREMES,
    edge_cases: Sequence[Mapping[str, int]] = (),
    flops: Callable[..., int] | None = None,
    bytes_moved: Callable[..., int] | None = None,
    baseline: Callable[..., Any] | PyTorch | tuple[PyTorch, ...] | None = None,
) -> Operation:
    """Makes an operation from its sizes, tensors and reference. Raises InputError for a mistake."""
    if mistake := next(mistakes_in(dict(locals())), None):
        raise InputError(f"the operation {name!r}: {mistake}")
    signature = DeclaredSignature(
        name, tuple(sizes), tuple(tensors), tuple(scalars), tuple(restrictions), tuple(extremes)
    )
    signature.settings = dict(settings or {})
    signature.size_defaults = {k: x for k, x in signature.settings.items() if x != NO_DEFAULT}
    checker = DeclaredChecker(
        signature, reference, tolerance or {}, tuple(hard_inputs), tuple(edge_cases)
    )
    peers = (baseline,) if isinstance(baseline, PyTorch) else baseline
    files = SOURCE_FILES
    # The checker hash of a shipped operation also covers the folder that declares it.
    caller = str(sys._getframe(1).f_globals.get("__package__"))
    if caller.startswith("gemmery.operations."):
        files += (f"operations/{caller.split('.')[2]}/*.py",)
    return Declared(name, tuple(dtypes), checker, flops, peers, files, None, bytes_moved)
