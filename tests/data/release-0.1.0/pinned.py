import pytest

import exactgrad as eg


# The golden of the second has a digest in its file name.
@pytest.mark.parametrize("name", ["plain", "Not Portable"])
def test_gradients(exactgrad_golden, name):
    layer = eg.nn.Linear(3, 2, generator=eg.random.Generator(len(name)))
    eg.mse(layer([1, 2, 3]), [0, 1]).backward()
