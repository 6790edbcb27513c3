"""Configs of Hugging Face models that are small enough for tests."""


def tiny_config(kind, hidden, inner, **changes):
    from transformers import AutoConfig

    sizes = {
        "vocab_size": 64, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 1,
        "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0,
    }  # fmt: skip
    return AutoConfig.for_model(kind, **sizes | changes)
