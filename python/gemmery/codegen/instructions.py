"""Generates C++ wrappers for PTX instructions whose operand lists depend on their shape."""

from dataclasses import dataclass

from gemmery.codegen.jinja import environment

_PTX_TYPES = {"fp16": "f16", "bf16": "bf16", "fp8": "e4m3", "bf8": "e5m2"}


@dataclass(frozen=True)
class Wgmma:
    """A warpgroup's 64 x n x 32 byte product, from shared memory into fp32 registers.

    With `a_in_registers`, A is four registers of each thread instead of a descriptor.
    """

    n: int
    dtype: str
    a_in_registers: bool = False

    @property
    def k(self) -> int:
        return 16 if self.dtype.endswith("16") else 32

    @property
    def name(self) -> str:
        return f"wgmmaM64N{self.n}K{self.k}{_PTX_TYPES[self.dtype].upper()}"

    @property
    def mnemonic(self) -> str:
        operand = _PTX_TYPES[self.dtype]
        return f"wgmma.mma_async.sync.aligned.m64n{self.n}k{self.k}.f32.{operand}.{operand}"

    @property
    def accumulators(self) -> int:
        return 64 * self.n // 128

    @property
    def definition(self) -> str:
        template = "wgmma_registers.cuh.j2" if self.a_in_registers else "wgmma.cuh.j2"
        return environment().get_template(template).render(wgmma=self, count=self.accumulators)
