"""The manual's examples run, and give the numbers that it shows."""

import json
import re
import shlex
from pathlib import Path

import pytest

import scmlang

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("text", blocks("scm"))
def test_models_run(text):
    assert len(scmlang.loads(text).sample(3)) == 3


@pytest.mark.parametrize("text", [*blocks("unfitted"), *map(Path.read_text, ROOT.glob("models/unfitted/*.scm"))])
def test_unfitted_models_check(text):
    assert scmlang.loads(text).graph.number_of_edges()


@pytest.mark.parametrize("code", blocks("python"))
def test_python_runs(code, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(code, names)
    assert isinstance(names["model"], scmlang.ProbabilisticModel)


@pytest.mark.parametrize(
    ("command", "shown"), re.findall(r"\$ scmlang (query .*)\n([-\d.]+)\n", "".join(blocks("console")))
)
def test_answers_are_those_shown(command, shown, cli):
    (answer,) = json.loads(cli(*shlex.split(command), "--json").out)
    assert answer["value"] == pytest.approx(float(shown), abs=0.0005 + 4 * answer["stderr"])


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), link
