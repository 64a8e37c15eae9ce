"""Read digits through seven concepts, and see what correcting some of them gains. It needs scikit-learn."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import scmlang

LIT = ["1111110", "0110000", "1101101", "1111001", "0110011", "1011011", "1011111", "1110000", "1111111", "1111011"]

digits = load_digits()
digit = torch.tensor(digits.target)
bars = torch.tensor([[int(bar) for bar in own] for own in LIT])[digit]
data = {"image": torch.tensor(digits.images / 16), "bars": bars, "digit": digit}
learning, test = ({name: own[rows] for name, own in data.items()} for rows in (slice(1200), slice(1200, None)))

torch.manual_seed(0)
encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))
model = scmlang.load(Path(__file__).parent.parent / "models/extern/digit_concepts.scm", externs={"encoder": encoder})
model = model.fit(learning).eval()
model.report.plot("concepts_training.png")

images, shares = {"image": test["image"]}, [count / 7 for count in range(8)]
figure, axes = plt.subplots(layout="constrained")
for policy in ("uniform", "random", "uncertainty"):
    accuracies = []
    for share in shares:
        corrected = model.do_concepts({"bars": test["bars"]}, images, share=share, policy=policy)
        guesses = corrected(images, output="mean", seed=0)["digit"].argmax(1)
        accuracies.append(float((guesses == test["digit"]).double().mean()))
    print(f"{policy:12}", *(f"{each:.3f}" for each in accuracies))
    axes.plot(shares, accuracies, "o-", label=policy)
axes.set(xlabel="share of the concepts corrected", ylabel="accuracy")
axes.legend()
figure.savefig("concepts_corrected.png")

print("Each bar's effect on each digit's probability:")
print(model.concept_effect("bars", "digit", images).round(2).to_string())
