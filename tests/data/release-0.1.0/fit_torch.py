import torch
from torch import nn

model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
x, ids = torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
for _ in range(2):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), ids).backward()
    optimizer.step()
