"""Hard and soft interventions, seen on the same people."""

from pathlib import Path

import scmlang

model = scmlang.load(Path(__file__).parent.parent / "models/heart_rate.scm")
people = model.sample(100_000, seed=0)

for name in ("blocker_in_lab", "blocker_in_life"):
    treated = model.do(name).sample(100_000, seed=0)
    change = treated["heart_rate"] - people["heart_rate"]
    hard_workers = people["exercise"] > 0.7
    print(f"{name}: {change.mean():+.1f} beats a minute; {change[hard_workers].mean():+.1f} in hard exercise")

model.do("blocker_in_lab").draw("heart_rate.svg")
