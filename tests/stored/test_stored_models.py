"""PyTorch files that 28eeb96 saved. Each check runs in a new process, as a user's program would."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.needs("torch"), pytest.mark.needs("transformers")]
CHECKS = Path(__file__).with_name("open_models.py")


def test_saved_models_and_packed_weights_open(unpack):
    unpack("28eeb96").python(CHECKS, "saved_models", "packed_states", "packed_weight")


@pytest.mark.slow
def test_exported_models_open(unpack):
    unpack("28eeb96").python(CHECKS, "exported_models")


@pytest.mark.slow
def test_saved_attention_opens(unpack):
    unpack("28eeb96").python(CHECKS, "saved_attention")
