"""A model is a torch module: find the dose whose mean response meets a target."""

import torch

import scmlang

model = scmlang.loads("""
param dose = 1
weight ~ LogNormal(4.3, 0.2)
response ~ Gamma(2 + 100 * dose / weight, rate=1)
""")

optimiser = torch.optim.Adam(model.parameters(), lr=0.2)
for step in range(80):
    optimiser.zero_grad()
    loss = (model(n=200, seed=step)["response"].mean() - 6) ** 2
    loss.backward()
    optimiser.step()

print(f"a dose of {model.params['dose'].item():.1f} gives a mean response of 6")
