"""Explanations, against closed forms and planted faults."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

import scmlang
from scmlang import ScmError, Unanswerable, loads

LINEAR = "z ~ Normal(0, 1)\nx ~ Normal(2 * z, 1)\ny ~ Normal(3 * x + 4 * z, 2)"


def close(table, truth, column="contribution", slack=1e-9):
    misses = (table[column] - pd.Series(truth)[table.index]).abs()
    assert (misses <= 5 * table.stderr + slack).all(), table


def test_arrows_and_shares_of_a_linear_gaussian_model():
    found = loads(LINEAR).explain("y")
    close(found.table, {"z": 100, "x": 9, "y": 4})
    close(found.arrows, {"x": 45, "z": 16}, "strength")
    assert found.arrows.equals(loads(LINEAR).arrow_strengths("y"))
    assert (found.table.stderr < 0.01 * found.table.contribution).all()
    assert (found.total, found.table.share.sum()) == pytest.approx((113, 1), rel=0.01)


def test_many_players_are_sampled_and_still_match():
    found = loads("x[0] ~ Normal(0, 1)\nfor t in 1..14 { x[t] ~ Normal(0.9 * x[t - 1], 1) }").explain("x[14]")
    assert found.method == "sampled orders"
    close(found.table, {f"x[{at}]": 0.81 ** (14 - at) for at in range(15)})


def test_an_interaction_is_split_evenly():
    model = loads("a ~ Normal(0, 1)\nb ~ Normal(0, 1)\nc: real[2] ~ Normal(0, 1)\ny = a + 2 * a * b + 3 * a * b * c[1]")
    close(model.explain("y").table, {"a": 1 + 2 + 3, "b": 2 + 3, "c": 3})


def test_labels_and_events_have_shares_and_arrows():
    model = loads("a ~ Bernoulli(0.5)\ns: {p, q} ~ if a then Categorical(0.9, 0.1) else Categorical(0.3, 0.7)")
    close(model.explain("s == q").arrows, {"a": 0.09}, "strength")
    assert model.explain("s").total == pytest.approx(2 * 0.24, rel=0.02)


@pytest.mark.parametrize("size", [6, 1e3, 1e9])
@pytest.mark.parametrize(
    "noise", ["Normal(0, 1)", "Uniform(-1, 1)", "Mixture([0.5, 0.5], [Normal(-1, 0.2), Normal(1, 0.2)])"]
)
def test_a_planted_fault_is_found_however_far_out(noise, size):
    model = loads(f"z ~ Normal(0, 1)\nx = z + {noise}\nw = 2 * x\ny ~ Normal(w - z, 1)")
    for cause in ("x", "w"):
        found = model.explain("y", model.do(f"{cause} += {2 * size}").sample(5, seed=0))
        assert (found.rows.idxmax(axis=1) == cause).all() and np.isfinite(found.rows).all().all()
        np.testing.assert_allclose(found.rows.sum(axis=1), found.scores - 1, atol=0.15)


def test_an_outliers_score_and_parts_match_their_definition():
    from scipy import stats

    found = loads("a ~ Normal(0, 1)\ny ~ Normal(a, 1)").explain("y", {"a": [2.5], "y": [3.0]})
    others = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)

    def score(y):
        return -np.log(2 * stats.norm.sf(np.abs(y) / 2**0.5)).mean()

    first = (score(2.5 + others) - 1 + score(3.0) - score(0.5 + others)) / 2
    assert (found.scores[0], found.rows.a[0]) == pytest.approx((score(3.0), first), abs=0.05)


def test_discrete_causes_and_missing_cells_are_explained():
    model = loads("k: {ok, odd, never} ~ Categorical(0.99, 0.01, 0)\nx ~ Normal(9 * (k != ok), 1)\ny ~ Normal(x, 1)")
    rows = pd.DataFrame(
        {"k": ["odd", None, "never", "ok", "ok"], "x": [9, 9, 9, None, 0], "y": [9, 9, 9, 1, 12]}, list("abcde")
    )
    found = model.explain("y", rows)
    assert found.rows.idxmax(axis=1)[list("abce")].tolist() == ["k", "k", "k", "y"]
    assert found.scores["d"] < 1


def test_a_change_in_mean_is_shared_as_the_changed_mechanisms_share_it():
    def model(shift, slope):
        return loads(f"w ~ Normal(0, 1)\nx ~ Normal({shift}, 1)\ny ~ Normal({slope} * x + w, 1)")

    old, new = model(0, 2).sample(4000, seed=0), model(1, 3).sample(3001, seed=1)
    found = model(0, 2).explain("y", new, baseline=old)
    close(found.table, {"x": 2.5, "y": 0.5, "w": 0})
    assert found.total == pytest.approx(new.y.mean() - old.y.mean(), rel=1e-9)
    assert found.table.in_sample.sum() == pytest.approx(found.total)
    assert found.table.contribution["w"] == 0
    assert set(found.table.index[found.table.changed]) == {"x", "y"}


def test_a_changed_table_gets_its_share():
    def model(chance, effect):
        return loads(f"x ~ Bernoulli({chance})\ny ~ Bernoulli(0.2 + {effect} * x)")

    found = model(0.2, 0.1).explain(
        "y", model(0.8, 0.7).sample(8000, seed=1), baseline=model(0.2, 0.1).sample(8000, seed=0)
    )
    close(found.table, {"x": 0.6 * 0.4, "y": 0.5 * 0.6})


def test_no_change_is_seldom_found_where_there_is_none():
    model = scmlang.generate(2, 3, preset="additive_noise", prob_linear_mechanism=1, prob_discretised=0.3, seed=0).model
    tables = [model.sample(200, seed) for seed in range(41)]
    assert (
        sum(model.explain("X4", new, baseline=old).table.changed.any() for old, new in itertools.pairwise(tables)) <= 5
    )


def test_the_command_line_gives_json_tables_and_pictures(cli, write, tmp_path):
    path, model = write("m.scm", LINEAR), loads(LINEAR)
    old, new = (
        write(f"{at}.csv", each.sample(50, at).to_csv(index=False))
        for at, each in enumerate([model, model.do("x += 30")])
    )
    first = json.loads(cli("explain", path, "y", "--json").out)[0]
    assert first["variable"] == "z"
    assert (first["contribution"], first["arrow_strength"]) == pytest.approx((100, 16), rel=0.02)
    for more in ([], ["--baseline", old]):
        assert json.loads(cli("explain", path, "y", "--data", new, *more, "--json").out)[0]["variable"] == "x"
        assert (
            "%"
            in cli(
                "explain",
                path,
                "y",
                "--data",
                new,
                *more,
                "--plot",
                tmp_path / "p.svg",
                "-o",
                tmp_path / f"o{len(more)}.csv",
            ).out
        )
    assert set(pd.read_csv(tmp_path / "o0.csv")["top cause"]) == {"x"}
    assert 'label=" 80%"' in cli("draw", path, "--strengths").out
    assert "needs --data" in cli("explain", path, "y", "--baseline", old).err


def test_what_cannot_be_explained_is_refused():
    with pytest.raises(Unanswerable):
        loads("x ~ Cauchy(0, 1)\ny ~ Normal(x, 1)").explain("y")
    hidden = loads("latent u ~ Normal(0, 1)\na ~ Normal(u, 1)\nb ~ Normal(a + u, 1)")
    with pytest.raises(Unanswerable, match="`u` is not measured"):
        hidden.explain("b", hidden.sample(9, 0)[["a", "b"]], baseline=hidden.sample(9, 1)[["a", "b"]])
    with pytest.raises(ScmError, match="no data"):
        hidden.explain("b", given="a")
    for target, message in {"yy": "`y`", "y{x = 1}": "actual world", "1": "constant", "[x, y]": "one value"}.items():
        with pytest.raises(ScmError, match=message):
            loads(LINEAR).explain(target)


def test_a_models_error_where_parents_have_moved_is_not_called_a_change():
    truth, model = (loads(f"x ~ Normal(0, 1)\ny ~ Normal(x + {bend} * x^2, 1)") for bend in (0.3, 0))
    found = model.explain("y", truth.do("x += 3").sample(1000, seed=1), baseline=truth.sample(1000, seed=0))
    assert found.table.changed.to_dict() == {"x": True, "y": False}
    close(found.table, {"x": 3 + 0.3 * 9, "y": 0})
