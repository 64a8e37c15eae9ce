import re
from xml.etree import ElementTree

import pygraphviz
import pytest

import scmlang

ODD = ["<b>x</b>", 'a"];b', "\\N & &amp;", "a:b", "end", "node", "n0_", "%%{init}%%"]


def test_dot_shows_kinds_weights_and_interventions(cli):
    graph = pygraphviz.AGraph(string=cli("draw", "models/smoking.scm", "--do", "ban", "--do", "cancer += 0 * u").out)
    assert graph.get_edge("smoking", "tar").attr["label"].strip() == "0.8"
    assert not graph.get_edge("u", "genotype").attr["label"]
    assert graph.get_edge("genotype", "smoking").attr["style"] == "dashed"
    assert graph.get_edge("u", "cancer").attr["color"] != graph.get_edge("tar", "cancer").attr["color"]
    assert len({graph.get_node(name).attr["fillcolor"] for name in ("u", "smoking", "tar", "cancer")}) == 4


def test_only_linear_edges_have_weights(cli, write):
    path = write("m.scm", "param k = 3\na, b, c, d\ny = k * (a - b / 2) + c + c^2 + 2 * Normal(d, 1)")
    graph = pygraphviz.AGraph(string=cli("draw", path).out)
    assert [graph.get_edge(name, "y").attr["label"].strip() for name in "abcd"] == ["3", "-1.5", "", "2"]


@pytest.mark.parametrize(
    ("name", "start"),
    [("g.svg", b"<?xml"), ("g.PNG", b"\x89PNG"), ("g.pdf", b"%PDF"), ("g.dot", b"digraph"), ("g.mmd", b"flowchart")],
)
def test_each_format_needs_no_graphviz_on_the_path(cli, tmp_path, monkeypatch, name, start):
    monkeypatch.setenv("PATH", "")
    assert cli("draw", "models/smoking.scm", "-o", tmp_path / name).status == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_names_stay_text(tmp_path):
    model = scmlang.loads(
        "\n".join(f"`{name}` = `{before}`" for before, name in zip(["root", *ODD], ODD, strict=False)) + "\nroot"
    )
    texts = ElementTree.fromstring(model._repr_svg_()).iter("{http://www.w3.org/2000/svg}text")
    assert {text.text.strip() for text in texts} == {*ODD, "root", "1"}
    model.draw(tmp_path / "g.mmd")
    nodes = re.findall(r'^  (\w+)\(\["([^"<>&%`]*)"\]\):::', (tmp_path / "g.mmd").read_text(), re.MULTILINE)
    assert [re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) for _, label in nodes] == [*ODD, "root"]
    assert len({identifier for identifier, _ in nodes} - {"end"}) == len(ODD) + 1
