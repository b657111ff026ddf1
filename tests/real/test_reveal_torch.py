"""PyTorch's trees depend on the processor, so the models are held to fresh inputs."""

import numpy as np
import pytest

from exactgrad.reveal.blackbox import opened
from exactgrad.reveal.inference import reveal


@pytest.mark.parametrize("n", [100, 1003])
@pytest.mark.parametrize(("target", "arguments"), [("torch.sum", 1), ("torch.dot", 2)])
def test_the_model_predicts_fresh_inputs(target, arguments, n):
    with opened(target, n) as box:
        model = reveal(box).model
        for inputs in np.random.RandomState(n).randn(20, arguments, n).astype(np.float32):
            assert model.replay(tuple(inputs)) == box(tuple(inputs))
