"""Which shapes of `torch.matmul` on this GPU give the bits of an order `mma:CHIP:FORMAT`.

`make gpu` runs it. A shape that differs is a finding about the library, and no failure.
"""

import sys

import numpy as np
import torch

import exactgrad as eg
from exactgrad.io.text import table
from exactgrad.softfloat.tensor_cores import CHIPS, formats_of

DTYPES = {"bfloat16": torch.bfloat16, "binary16": torch.float16, "tf32": torch.float32}
SHAPES = [
    *((16, k, 16) for k in (8, 16, 32, 64, 256, 4096)),
    *((n, n, n) for n in (64, 256, 1024)),
    *((1, 576, 1536), (128, 576, 1536), (128, 1536, 576), (33, 77, 45)),
]


def operands(format, m, k, n):
    """Every other row's products cancel in pairs, so that a narrow result shows what was cut."""
    draw = eg.random.Generator(0)
    a, b = (eg.round_to(draw.normal(shape), format).numpy() for shape in ((m, k), (k, n)))
    half = k // 2
    a[::2, half : 2 * half], b[half : 2 * half] = -a[::2, :half], b[:half]
    a[:, 0], a[:, half] = a[:, 0] * 64, a[:, half] * 64
    return a, b


def compare(multiply, format, shape):
    """For each chip that has the format, how many of the results differ from `multiply`'s."""
    a, b = operands(format, *shape)
    theirs = multiply(*(torch.from_numpy(x).to(DTYPES[format]) for x in (a, b)))
    bits, counts = theirs.float().numpy().view(np.uint32), {}
    for chip in (name for name, row in CHIPS.items() if format in formats_of(row)):
        with eg.use_order(f"mma:{chip}:{format}"):
            ours = eg.matmul(a, b)
        ours = ours if format == "tf32" else eg.round_to(ours, format)
        counts[chip] = int(np.count_nonzero(ours.bits() != bits))
    return counts


def report(multiply, formats, shapes):
    yield "format", "m × k × n", "chips whose bits agree"
    for format in formats:
        for m, k, n in shapes:
            counts = compare(multiply, format, (m, k, n))
            same, nearest = [x for x in counts if not counts[x]], min(counts, key=counts.get)
            none = f"none; {nearest} differs in {counts[nearest]:,} of {m * n:,}"
            yield format, f"{m} × {k} × {n}", ", ".join(same) or none


def main():
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so nothing was compared")
    settings = torch.backends.cuda.matmul
    settings.allow_tf32 = True
    settings.allow_bf16_reduced_precision_reduction = False
    settings.allow_fp16_reduced_precision_reduction = False
    formats = list(DTYPES) if torch.cuda.get_device_capability() >= (8, 0) else ["binary16"]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, CUDA {torch.version.cuda}")
    rows = report(lambda a, b: torch.matmul(a.cuda(), b.cuda()).cpu(), formats, SHAPES)
    print("\n".join(table(rows)))


if __name__ == "__main__":
    main()
