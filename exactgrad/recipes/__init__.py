"""The named runs that goldens pin."""

from typing import Any

from exactgrad.recipes import foreign, operations, pretrained, runs
from exactgrad.recipes.base import Bundled, Large, ModelRecipe, Recipe, Step

__all__ = ["BUNDLED", "RECIPES", "Bundled", "Recipe", "Step"]

RECIPES: dict[str, Recipe[Any]] = {
    r.name: r for r in (*operations.RECIPES, *runs.RECIPES, *foreign.RECIPES)
}
BUNDLED: dict[str, Bundled] = {
    b.name: b for b in (*operations.BUNDLED, *runs.BUNDLED, *foreign.BUNDLED)
}
# These need a pretrained model, so they stand apart from what runs anywhere.
MODEL_RECIPES: dict[str, ModelRecipe[Any]] = {r.name: r for r in pretrained.RECIPES}
LARGE: dict[str, Large] = {item.name: item for item in pretrained.LARGE}
