"""A program that tries one layer kernel, and prints each finding as soon as it has it.

Its arguments are the arch, the verifier, the library, and the kernel's variant as JSON. It is a
process of its own so that a crash or a hang costs no other kernel its checks.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from gemmery.archs import arch_named
from gemmery.bench.devices.discovery import device_for, open_device
from gemmery.bench.verification.guarded import Placement
from gemmery.bench.verification.session import Record, Session
from gemmery.bench.verification.trials import AT_START, INTEGERS, RANDOM, Scope, Trial
from gemmery.operations.gemm.fusion import fusions_of
from gemmery.runtime.abi import Binary
from layer_sweeps import operation_of

SPLITS = ("split_k=3", "split_k=2 reduction=atomic", "split_k=3 reduction=stream_k")
HOPPER_OPTIONS = ("", "pdl=1 order=1", *(f"pdl=1 {split}" for split in SPLITS))
UNALIGNED = Placement(at_end=True, gaps=(1, 3, 5, 7), offsets=(0, 1, 3, 1))
ALONE = ((), ("bias",), ("residual",), ("relu",), ("silu",), ("gelu",), ("gelu_tanh",))


def groups_of_trials(operation, dtype, layout, options):
    """From the plainest to the hardest, so that the first failure points at its cause."""

    def trial(shape, fusion, recipe=RANDOM, placement=AT_START, **scalars):
        case = operation.signature.case(dtype, layout, *shape)
        case = replace(case, fusion=fusion, scalars=tuple(scalars.items()))
        return [Trial(case, recipe, (placement,))]

    is_gated = operation.layer == "gated"
    alone = [each.words for each in fusions_of("gated")] if is_gated else ALONE
    exact, full = (
        (("relu",), ("silu",)) if is_gated else (("bias", "residual"), ("bias", "gelu", "residual"))
    )
    yield options, trial((200, 264, 528), exact, INTEGERS)
    for fusion in alone:
        yield options[::2], trial((200, 264, 528), fusion)
    yield options, trial((1, 1152, 896), full)
    yield options, trial((67, 131, 521), exact, INTEGERS, UNALIGNED)
    yield options, trial((200, 264, 528), full, RANDOM, UNALIGNED, alpha=-0.5, beta=2)
    yield options[:1], trial((9, 8, 0), full)
    # There are more tiles than SMs, so held chunks and the staging buffers are used again.
    yield options[1::3] or options, trial((2200, 2056, 400), exact, INTEGERS)
    yield options[:1], Scope(dtype, layout).trials(operation)


def main(arch_name, verifier, library, variant):
    start, arch, binary = time.monotonic(), arch_named(arch_name), Binary(library)
    [traits] = binary.traits.values()
    operation = operation_of(json.loads(variant), arch)
    device = open_device(device_for(arch), Path(verifier))
    options = HOPPER_OPTIONS if traits["family"] == "hopper" else ("",)
    for its, trials in groups_of_trials(operation, traits["dtype"], traits["layout"], options):
        label = trials[0].case if len(trials) == 1 else "the edge cases"
        print(f"{time.monotonic() - start:4.1f} s: {label}", flush=True)
        records = [Record(binary, each) for each in its]
        Session(device, operation, records).run(trials)
        for record in records:
            for finding in filter(None, [record.fault, *record.declined[:1]]):
                print(f"WRONG with [{record.options}] {finding}", flush=True)
    print("finished", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
