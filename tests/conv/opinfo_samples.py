"""Runs PyTorch's own samples for conv2d on a release. Importing them changes PyTorch's settings."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db

import gemmery

library, device = gemmery.load(sys.argv[1]), sys.argv[2]
[info] = [each for each in op_db if each.name == "nn.functional.conv2d"]
samples = list(info.sample_inputs(device, torch.bfloat16))
samples += [each.noncontiguous() for each in samples]
for sample in samples:
    tensors = sample.input, *sample.args
    expected = F.conv2d(*(t if t is None else t.double() for t in tensors), **sample.kwargs)
    found = library.conv2d(*tensors, **sample.kwargs)
    torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=2**-9)

mistakes = [each.sample_input for each in info.error_inputs(device)]
for sample in mistakes:
    # These are mostly in fp32, which would be refused for that alone.
    tensors = (t.bfloat16() if t.is_floating_point() else t for t in (sample.input, *sample.args))
    with pytest.raises(gemmery.GemmeryError, match=r"^(?!abi|device)\w+: "):
        library.conv2d(*tensors, **sample.kwargs)
print(len(samples), len(mistakes))
