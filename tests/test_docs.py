"""The manual's examples run, and give the numbers that it shows."""

import json
import re
import shlex
from pathlib import Path

import pytest

import scmlang
from scmlang.ir.printer import KEYWORDS
from scmlang.ir.program import MARKS
from scmlang.ir.signatures import FAMILY_NAMES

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
    assert names["scmlang"] is scmlang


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


def test_the_editors_grammar_colours_every_keyword_and_family():
    rules = json.loads((ROOT / "editors/vscode/scm.tmLanguage.json").read_text())["patterns"]

    def scope(text):
        return next(rule["name"].split(".")[0] for rule in rules if re.match(rule["match"], text))

    assert {scope(f"{word} x") for word in (*KEYWORDS - {"_"}, *MARKS)} == {"keyword", "storage"}
    assert {scope(f"{name}(") for name in FAMILY_NAMES} == {"support"}
    assert [scope(each) for each in ("# if", "`if`", '"#"', "1e-3")] == ["comment", "variable", "string", "constant"]


def test_the_tutorial_runs_and_its_interval_holds_the_truth(cli, tmp_path, monkeypatch):
    (tmp_path / "study").mkdir()
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)
    script = "".join(blocks("tutorial"))
    path, text = re.search(r"cat > (\S+) <<END\n(.*?)END", script, re.DOTALL).groups()
    Path(path).write_text(text)
    for args in map(shlex.split, re.findall(r"^scmlang (.*)", script, re.MULTILINE)):
        assert cli(*args).status == 0, args
        if "--fit" in args:
            low, high = json.loads(cli(*args, "--json").out)[0]["interval"]
            assert 0.2 < low < 0.24 < high < 0.28
