"""Language models, and loading and saving them."""

from exactgrad.models.causal import LanguageModel
from exactgrad.models.gpt2 import GPT2, GPT2Config
from exactgrad.models.llama import LinearScaling, Llama, Llama3Scaling, LlamaConfig
from exactgrad.models.sampling import generate
from exactgrad.models.storage import load, save

__all__ = [
    "GPT2",
    "GPT2Config",
    "LanguageModel",
    "LinearScaling",
    "Llama",
    "Llama3Scaling",
    "LlamaConfig",
    "generate",
    "load",
    "save",
]
