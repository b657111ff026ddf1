import numpy as np
from safetensors.numpy import save

from exactgrad.io.safetensors import metadata_of, serialize


def test_the_writer_gives_the_bytes_of_the_safetensors_package():
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensors = {
        "layer.2": matrix.T,
        "layer.10": matrix,
        "loss": np.array(-0.0, np.float32),
        "empty": np.zeros((0, 3), np.float32),
    }
    metadata = {"config": '{\n  "a": 1\n}\n'}
    data = serialize(tensors, metadata)
    assert data == save({name: x.copy("C") for name, x in tensors.items()}, metadata)
    assert metadata_of(data) == metadata
    assert metadata_of(data[:20]) is None
