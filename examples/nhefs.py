"""The weight that smokers gain by quitting, from the NHEFS study. It needs `pip install causaldata`."""

from pathlib import Path

from causaldata import nhefs

import scmlang

model = scmlang.load(Path(__file__).parent.parent / "models/unfitted/nhefs.scm")
print(model.query("effect", fit=nhefs.load_pandas().data))
