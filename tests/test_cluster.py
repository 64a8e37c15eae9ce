"""A real local cluster of two worker processes gives the rows of a single process."""

import os
import signal

import pandas as pd
import pytest
import torch

import scmlang
from scmlang import ScmError

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = """param slope = 2
latent u ~ Gamma(2, rate=1)
x ~ Bernoulli(logit=u - 2)
s: {a, b} ~ Categorical(logits=[0, u])
v: real[2] ~ Normal(slope * x + u, 1)
"""


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as own:
        yield own


def test_a_cluster_writes_the_rows_of_one_process(client, cli, write, tmp_path):
    path, folder, single = write("m.scm", MODEL), tmp_path / "rows", tmp_path / "single.parquet"
    data = scmlang.load(path).sample(70_000, seed=1).drop(columns="u").assign(note="=1")
    data.to_parquet(tmp_path / "data.parquet")
    for options in (["-n", 50_001], ["--data", tmp_path / "data.parquet", "--given", "x", "--draws", 2]):
        args = ["run", path, "--do", "x = 1", "--seed", 7, *options, "-o"]
        assert cli(*args, folder, "--scheduler", client.scheduler.address).status == cli(*args, single).status == 0
        assert len(list(folder.iterdir())) > 1
        pd.testing.assert_frame_equal(pd.read_parquet(folder), pd.read_parquet(single), check_exact=True)
    fits = [cli("fit", write("f.scm", "s: label ~ Categorical(?)"), each, "-o", "-") for each in (folder, single)]
    assert fits[0].out == fits[1].out != ""

    model = scmlang.loads("x ~ Normal(0, 1)\ny ~ Normal(log(x), 1)")
    rows = pd.DataFrame({"x": [1.0, 2.0], "y": [0.5, 0.7]}, ["a", "b"])
    scmlang.distribute(model, folder, client, data=rows, do="x = 3")
    assert pd.read_parquet(folder)["y"].tolist() == model.counterfactual(rows, do="x = 3")["y"].tolist()
    with pytest.raises(scmlang.RangeError, match="in `y`, log"):
        scmlang.distribute(model, folder, client, n=10_000)
    assert len(pd.read_parquet(folder)) == 2
    with pytest.raises(ScmError, match="must be a new folder"):
        scmlang.distribute(model, tmp_path, client, n=1)

    def fatal(x, mark=tmp_path / "killed", home=os.getpid()):  # noqa: B008
        if os.getpid() != home and x.max() > 3.9 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.sin(x)

    model = scmlang.loads("extern f: real\nx ~ Normal(0, 1)\ny ~ Normal(f(x), 1)", externs={"f": fatal})
    scmlang.distribute(model, folder, client, n=100_000, seed=0)
    assert (tmp_path / "killed").exists()
    pd.testing.assert_frame_equal(pd.read_parquet(folder), model.sample(100_000, seed=0), check_exact=True)
