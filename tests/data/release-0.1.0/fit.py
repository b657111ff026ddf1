import sys
from pathlib import Path

import exactgrad as eg

x = eg.tensor(list(Path("text.txt").read_bytes()[:2])) / 128
layer = eg.nn.Linear(2, 1, generator=eg.random.Generator(0))
optimizer = eg.optim.SGD(layer.parameters(), lr=0.001)
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    eg.mse(eg.tanh(layer(x)), [0.5]).backward()
    optimizer.step()
