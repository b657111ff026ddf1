import numpy as np
import pytest

import exactgrad as eg
from exactgrad.recipes.datasets import example_of
from exactgrad.recipes.pretrained import ScoreSettings, score, windows_of
from support.tiny_models import tiny_model


@pytest.mark.parametrize(("context", "stride"), [(2, 1), (5, 2), (5, 4), (8, 1)])
@pytest.mark.parametrize("length", [2, 5, 6, 9, 20])
def test_each_token_but_the_first_is_a_target_once(context, stride, length):
    windows = windows_of([example_of(range(length))], ScoreSettings(context, stride))
    targets = [t for window in windows for t in window.labels[1:] if t != -100]
    assert targets == list(range(1, length))
    assert max(len(window.ids) for window in windows) == min(context, length)


def test_examples_count_by_their_targets_as_in_one_padded_batch():
    examples = [example_of([1, 2, 3, 4, 5]), example_of([9]), example_of([6, 7, 8], [6, -100, 8])]
    with eg.use_backend("numpy"):
        (step,) = score(ScoreSettings(8, 4, grads=True), tiny_model(), examples)
        model = tiny_model()
        ids = [[1, 2, 3, 4, 5], [6, 7, 8, 0, 0]]
        loss = model.loss(ids, [ids[0], [6, -100, 8, -100, -100]])
        loss.backward()
    assert step.loss.item() == pytest.approx(loss.item(), rel=1e-6)
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(step.gradients[name].numpy(), parameter.grad.numpy(), atol=1e-5)
