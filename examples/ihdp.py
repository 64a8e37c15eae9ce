"""Each child's gain from home visits, in Hill's (2011) benchmark: python examples/ihdp.py ihdp_npci_1.csv

The file is one of those in the AMLab-Amsterdam/CEVAE repository. Its true effects are used only to judge.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import scmlang

if len(sys.argv) != 2:
    sys.exit(__doc__)
covariates = [f"x[{at}]" for at in range(25)]
table = pd.read_csv(sys.argv[1], names=["visits", "score", "other", "mu0", "mu1", *covariates]).sample(
    frac=1, random_state=0
)
seen = table[["visits", "score", *covariates]]
# `fit` splits off validation rows of its own, so the rows are parted three ways.
learning, test = seen[len(seen) // 5 :], seen[: len(seen) // 5]
truth = (table.mu1 - table.mu0)[test.index].to_numpy()

path = Path(__file__).parent.parent / "models/unfitted/ihdp.scm"
texts = {"chosen": path.read_text(), "Flow": path.read_text().replace("score(visits, x)", "score ~ Flow(visits, x)")}
models = {name: scmlang.loads(text).fit(learning) for name, text in texts.items()}
models["Flow"].report.plot("ihdp_training.png")

evaluation = models["chosen"].evaluate(test, treatment="visits")
print(evaluation)
evaluation.plot("ihdp_checks.png")

figure, axes = plt.subplots(layout="constrained")
for name, model in models.items():
    for method, evidence in {"from covariates": test[covariates], "by abduction": test}.items():
        effects = model.query("effect", evidence, per_unit=True).units.iloc[:, 0].to_numpy()
        pehe, ate_error = np.sqrt(np.mean((effects - truth) ** 2)), abs(effects.mean() - truth.mean())
        print(f"{name}, {method}: root PEHE {pehe:.3f}, ATE error {ate_error:.3f}")
        deciles = np.array_split(effects.argsort(), 10)
        axes.plot(
            *([each[rows].mean() for rows in deciles] for each in (effects, truth)), "o-", label=f"{name}, {method}"
        )
axes.axline((truth.mean(), truth.mean()), slope=1, color="grey", linestyle=":")
axes.set(xlabel="estimated effect, by decile", ylabel="true effect")
axes.legend()
figure.savefig("ihdp_calibration.png")
