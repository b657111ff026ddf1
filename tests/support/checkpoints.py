"""A tiny model of each kind that `load` knows."""

from dataclasses import replace

from exactgrad.models import GPT2, GPT2Config, LinearScaling, Llama, Llama3Scaling, LlamaConfig
from exactgrad.random import Generator

_LLAMA = LlamaConfig(11, 8, 5, 2, 2, 1, rope_theta=50.0, eos_token_ids=(3,))
CONFIGS = {
    "llama": _LLAMA,
    "tied": replace(_LLAMA, tie_word_embeddings=True, bos_token_id=1, eos_token_ids=(3, 4)),
    # Of its four frequencies, one is kept, one is blended and two are slowed.
    "llama3": replace(_LLAMA, head_dim=8, rope_scaling=Llama3Scaling(8.0, 1.0, 4.0, 32)),
    "linear": replace(_LLAMA, rope_scaling=LinearScaling(3.0)),
    "biases": replace(_LLAMA, attention_bias=True, mlp_bias=True),
    "qwen2": replace(_LLAMA, model_type="qwen2"),
    "mistral": replace(_LLAMA, model_type="mistral", head_dim=6),
    "ssm": replace(_LLAMA, mixer="ssm", eos_token_ids=()),
    "gpt2": GPT2Config(11, 300, 8, 2, 2),
    "gpt2 untied": GPT2Config(11, 300, 9, 1, 3, 5, "gelu", tie_word_embeddings=False),
}


def tiny_model(name):
    """Every weight is random and large enough to matter."""
    config, generator = CONFIGS[name], Generator(1)
    model = (GPT2 if isinstance(config, GPT2Config) else Llama)(config, generator=generator)
    for parameter in model.parameters():
        parameter.copy_(generator.uniform(parameter.shape, -1, 1))
    return model
