"""From what was seen of each patient, what their risk would have been under another treatment plan."""

from pathlib import Path

import scmlang

model = scmlang.load(Path(__file__).parent.parent / "models/time_varying.scm")

# Frailty is never measured, and one visit's illness was not recorded.
records = model.sample(200, seed=0).drop(columns=["frailty", "illness[3]"])

risk = model.query("P(relapse{always})", records, per_unit=True, n=2048)
print(f"{records['relapse'].mean():.1%} relapsed; had all been treated at every visit, {risk.value:.1%} would have")

relapsed = records["relapse"] == 1
spared = relapsed & (risk.units.iloc[:, 0] < 0.5)
print(f"{spared.sum()} of the {relapsed.sum()} would more likely than not have been spared")
print(*risk.notes)
