"""The large tier: runs of real checkpoints, whose goldens ship without the weights."""

from typing import Any

from exactgrad.recipes.base import Large, ModelRecipe
from exactgrad.recipes.finetuning import FINETUNE
from exactgrad.recipes.generating import GENERATE, GenerateSettings
from exactgrad.recipes.scoring import SCORE, ScoreSettings

RECIPES: tuple[ModelRecipe[Any], ...] = (SCORE, GENERATE, FINETUNE)

_SMOLLM2, _DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
# "The quick brown fox jumps over the lazy dog.", for SmolLM2 between two special tokens.
_SMOLLM2_IDS = "1 504 2365 6354 16438 27003 690 260 23790 2767 30 2"
_DISTILGPT2_IDS = "464 2068 7586 21831 18045 625 262 16931 3290 13"

_GREEDY = GenerateSettings("504 2365 6354 16438", "0", 8)
_SAMPLED = GenerateSettings(
    "464 2068 7586 21831", "50256", 8, "0.8", top_k=400, top_p="0.9", seed=1
)

LARGE = (
    Large("smollm2-score", _SMOLLM2, SCORE, ScoreSettings(8192, 4096, True, _SMOLLM2_IDS)),
    Large("smollm2-generate", _SMOLLM2, GENERATE, _GREEDY),
    Large("distilgpt2-score", _DISTILGPT2, SCORE, ScoreSettings(1024, 512, True, _DISTILGPT2_IDS)),
    Large("distilgpt2-generate", _DISTILGPT2, GENERATE, _SAMPLED),
)
