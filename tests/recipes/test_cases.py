"""The cases behind the operation goldens: they cover every operation and each says something."""

from functools import cache

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.ops.define import OPERATIONS
from exactgrad.recipes.operations import BUNDLED, RECIPES, CaseSettings
from support.watching import operations_differentiated

each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)


@cache
def steps_of(recipe, seed=0, order="runs"):
    with eg.use_backend("numpy"), eg.use_order(order):
        return list(recipe.run(CaseSettings(seed), {}))


def bits_in(step):
    tensors = (*step.outputs.values(), *step.gradients.values())
    return np.concatenate([tensor.bits().ravel() for tensor in tensors])


def test_every_operation_is_in_a_small_golden():
    def run_all():
        for golden in BUNDLED:
            if golden.tier == "small":
                list(golden.recipe.run(golden.settings, {}))

    with eg.use_backend("numpy"):
        assert operations_differentiated(run_all) == set(OPERATIONS)


@each_recipe
def test_steps_are_counted_and_named_apart(recipe):
    names = [step.name for step in steps_of(recipe)]
    assert len(set(names)) == len(names) == recipe.count_steps(CaseSettings())


@each_recipe
def test_nan_never_wipes_out_a_case(recipe):
    for step in steps_of(recipe):
        assert (bits_in(step) != 0x7FC00000).mean() > 0.2, step.name


@pytest.mark.parametrize("recipe", RECIPES[:4], ids=lambda recipe: recipe.name)
def test_results_hold_every_kind_of_number(recipe):
    bits = np.concatenate([bits_in(step) for step in steps_of(recipe)])
    assert {0, 0x7F800000, 0xFF800000, 0x7FC00000} <= set(bits.tolist())
    assert ((bits > 0) & (bits < 0x00800000)).any()


def test_the_order_shows_in_the_long_sums():
    (recipe,) = (r for r in RECIPES if r.name == "ops-long-sums")
    pairs = zip(steps_of(recipe), steps_of(recipe, order="sequential"), strict=True)
    alike = {a.name for a, b in pairs if np.array_equal(bits_in(a), bits_in(b))}
    # A last run of one term is added as one long loop would add it.
    assert alike == {"sum of 256", "sum of 257", "embedding"}


def test_the_seed_changes_the_operands():
    first, second = (steps_of(RECIPES[2], seed)[0] for seed in (0, 1))
    assert not np.array_equal(bits_in(first), bits_in(second))


@pytest.mark.parametrize("seed", [-1, 1 << 64, "1", 1.0])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(eg.ArgumentError, match="seed"):
        CaseSettings(seed)
