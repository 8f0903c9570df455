from importlib.util import find_spec

import pytest
import torch

SIZES = {
    "vocab_size": 23,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
}


collect_ignore_glob = [] if find_spec("transformers") else ["test_*.py"]  # an extra, which a GPU machine may lack


@pytest.fixture(scope="session")
def tiny_model():
    """Builds a random model. The wide initialisation makes its output depend on the whole context."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def build(kind, seed=0, noise=0.0, **options):
        special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
        layers = {} if kind == "gpt2" else {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
        config = AutoConfig.for_model(kind, **{**SIZES, **special, **layers, "initializer_range": 0.3, **options})
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
        return model

    return build
