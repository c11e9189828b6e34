"""Finding a direction, reading it back, and how well a direction can be read."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import mannwhitneyu
from transformers import AutoModelForCausalLM, AutoTokenizer

import audits
import tiny
from calibration import planted
from circuitaudit.analysis.scope import separation_shares
from circuitaudit.cli import main
from circuitaudit.engine.directions import probe, token_at
from circuitaudit.engine.gradients.das import Alignment, Interchange
from circuitaudit.engine.load import load_backend
from circuitaudit.errors import AuditError
from circuitaudit.report.content.results import ClaimResults
from circuitaudit.report.figures.claim import claim_figures
from circuitaudit.tasks.prompts import Prompt

CLAIM = {"model": "model", "task": "rows.csv", "methods": ["mean"], "random_circuits": 2}
STEER = {"steer": {"doses": [1]}}
LAST_DIFFERENCE = "last difference"


def proposed(**keys):
    return {"circuit": {"propose": {"parts": "direction"} | keys}}


def rows(seed):
    """Each pair differs before its last token."""
    table = pd.DataFrame(tiny.prompt_rows(seed=seed)).drop(columns="pos_A")
    table[["prompt", "counterfactual"]] += " w1"
    return table.assign(split=["discovery"] * 12 + ["test"] * 12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("directions")
    shutil.copytree(model_of("gpt2"), folder / "model")
    tiny.save_model(folder / "seed", seed=1)
    rows(0).to_csv(folder / "rows.csv", index=False)
    rows(0).drop(columns="split").to_csv(folder / "unsplit.csv", index=False)
    rows(1).to_csv(folder / "other.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    replicas = {"seeds": ["seed"], "checkpoints": ["seed"], "propose": {"parts": "direction"}}
    claims = {
        "means": CLAIM | proposed() | {"controls": ["other.csv"], "replicas": replicas},
        "probe": CLAIM | proposed(by="probe", layers=1, everywhere=True) | STEER,
    }
    return audits.audit(audits.write_study(folder, claims))


def found_file(folder, tables, claim):
    return folder / "results" / tables.of(claim, "found_circuits")["file"].item()


def hidden_states(folder, split, layer, back):
    """[2, rows, width], by transformers alone."""
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    table = rows(0).query("split == @split")

    @torch.no_grad()
    def state(text):
        states = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
        return states.hidden_states[layer][0, -back].numpy()

    return np.array([list(map(state, table[side])) for side in ("prompt", "counterfactual")])


def test_the_direction_is_the_difference_of_the_discovery_means_at_the_best_place(folder, found):
    sweep = found.of("means", "sweep")
    # Nothing differs at the last token before the first block.
    assert len(sweep) == 5
    best = sweep.loc[sweep[["necessity", "restoration"]].clip(upper=1).sum(axis=1).idxmax()]
    assert sweep.index[sweep["chosen"]].tolist() == [best.name]
    written = json.loads(found_file(folder, found, "means").read_text())
    assert written["site"] == f"blocks.{best['layer']}.hook_resid_pre"
    back = {"end": 1, LAST_DIFFERENCE: 2}[best["position"]]
    prompts, counterfactuals = hidden_states(folder, "discovery", best["layer"], back).mean(1)
    np.testing.assert_allclose(written["vectors"], [prompts - counterfactuals], atol=1e-5)


def test_separation_is_the_auroc_on_the_test_rows(folder, found):
    written = json.loads(found_file(folder, found, "probe").read_text())
    assert (written["site"], written["at"]) == ("everywhere", "blocks.1.hook_resid_pre")
    areas = [
        mannwhitneyu(*hidden_states(folder, "test", 1, back) @ written["vectors"][0]).statistic
        / 12**2
        for back in (1, 2)
    ]
    expected = max(*areas, *(1 - area for area in areas))
    assert audits.value(found, "probe", "separation", "none") == pytest.approx(expected)


def test_many_axes_of_noise_separate_nothing():
    noise = np.random.default_rng(0).normal(size=(2, 60, 100))
    assert separation_shares(noise).mean() < 0.65
    noise[0, :, 7] += 6
    assert separation_shares(noise).mean() > 0.99


def test_replicas_propose_their_own_direction_or_take_the_claims(found):
    origins = found.of("means", "contexts").query("context == 'seed'").set_index("axis")["origin"]
    assert origins.to_dict() == {"seed": "proposed", "checkpoint": "claim"}
    by_axis = [
        audits.value(found, "means", "necessity", scope=f"{axis}:seed") for axis in origins.index
    ]
    assert np.isfinite(by_axis).all()
    assert by_axis[0] != by_axis[1]


def test_a_comparison_tells_two_found_directions_apart(folder, found, capsys):
    main(["compare", "means", "probe", "-d", str(folder)])
    assert "found direction" in capsys.readouterr().out


def test_the_sweep_is_drawn(found):
    (sweep,) = [
        each for each in claim_figures(ClaimResults(found, "means")) if each.name == "sweep"
    ]
    assert [len(panel.layers) for panel in sweep.panels] == [2, 3]
    assert sum(panel.chosen is not None for panel in sweep.panels) == 1


def test_a_found_direction_reads_back_without_the_rows_that_found_it(folder, found, tmp_path):
    claim = CLAIM | {"task": "unsplit.csv"} | STEER
    claims = {
        name: claim | {"circuit": str(found_file(folder, found, name))} for name in found.claims
    }
    claims["declared"] = claim | {"circuit": ["line"]}
    line = {"file": str(found_file(folder, found, "probe")), "site": "everywhere"}
    again = audits.audit(audits.write_study(folder, claims, directions={"line": line}), tmp_path)
    assert again["claims"]["prompts"].tolist() == [12, 12, 12]
    for name, original in {"means": "means", "probe": "probe", "declared": "probe"}.items():
        for quantity, method in (("necessity", "mean"), ("separation", "none")):
            expected = audits.value(found, original, quantity, method)
            assert audits.value(again, name, quantity, method) == pytest.approx(expected, abs=1e-5)
    # It is everywhere, and its file says where to add it.
    doses = [
        audits.value(again, name, "steered", "none", "dose:1") for name in ("probe", "declared")
    ]
    assert doses[0] == pytest.approx(doses[1])


def test_a_probe_minimises_its_penalised_loss():
    vectors = torch.randn(2, 30, 8, generator=torch.Generator().manual_seed(0)) * 5
    vectors[0, :, 0] += 6
    centred = (vectors - vectors.mean((0, 1))).double()
    margins = centred @ probe(*vectors)[0].double()
    biases = torch.linspace(-2, 2, 40001)[:, None, None]
    errors = torch.tensor([[1.0], [0.0]]) - (margins + biases).sigmoid()
    at_best_bias = errors[errors.sum((1, 2)).abs().argmin()]
    stationary = (at_best_bias[..., None] * centred).sum((0, 1)) / centred.square().mean()
    np.testing.assert_allclose(probe(*vectors)[0], stationary, atol=1e-3)


def test_pairs_of_unequal_length_are_compared_where_they_last_differ():
    row = Prompt((1, 2, 3, 8, 9), (1, 4, 8, 9))
    assert [token_at(each, LAST_DIFFERENCE) for each in (row, row.mirrored)] == [2, 1]


@pytest.mark.parametrize(
    ("claim", "words"),
    [
        (proposed(top=2), "'top' does not go with `parts: direction`"),
        (proposed(by="eap"), "is found by mean_difference"),
        (proposed(parts="heads", by="das", top=1), "is found by mean_difference"),
        (proposed(parts="heads", layers=[1], top=1), "'layers' does not go with"),
        (proposed(rank=2), "'rank' goes with `by: das`"),
        (proposed(by="das", rank=32), "under the model's width"),
        (proposed(layers=[3]), "0 to 2"),
        (proposed() | {"evidence": ["size_curve"]}, "size_curve"),
        (proposed() | {"evidence": ["rivals"]}, "no others of its kind"),
        (proposed(everywhere=True) | {"evidence": ["minimality"]}, "runs the circuit alone"),
    ],
)
def test_what_cannot_be_found_is_refused_before_any_run(folder, claim, words):
    with pytest.raises(AuditError, match=words):
        audits.plan_of(audits.write_study(folder, {"c": CLAIM | claim}))


def test_pairs_that_are_listed_both_ways_have_no_mean_difference(folder, tmp_path):
    table = rows(0)
    swapped = table.assign(prompt=table["counterfactual"], counterfactual=table["prompt"])
    pd.concat([table, swapped]).to_csv(folder / "both.csv", index=False)
    study = audits.write_study(folder, {"c": CLAIM | proposed() | {"task": "both.csv"}})
    with pytest.raises(AuditError, match="have the same mean"):
        audits.audit(study, tmp_path)


def test_the_judge_chooses_and_another_that_agrees_generates_nothing(tmp_path, monkeypatch):
    """The planted model says red after a red cue, and has that at its last token from block 1."""
    planted.write_inputs(tmp_path)
    for colour, count in (("red", 10), ("green", 16)):
        lines = [f"start filler{number} {colour}{number % 8} relay ask" for number in range(count)]
        (tmp_path / f"{colour}.txt").write_text("\n".join(lines))

    def audit(judge, directory=None, **engine):
        task = {"file": "red.txt", "against": "green.txt", "generate": 1, "judge": judge}
        claim = CLAIM | proposed() | {"model": "models/planted", "task": "lists"}
        study = audits.write_study(tmp_path, {"c": claim}, tasks={"lists": task}, engine=engine)
        return audits.audit(study, directory)

    uncached = audit({"contains": ["red"]}, tmp_path / "uncached", cache_gb=0)
    first = audit({"contains": ["red"]})
    pd.testing.assert_frame_equal(uncached["estimates"], first["estimates"], check_exact=True)
    sweep = first["sweep"].set_index(["scored_by", "layer", "position"])
    assert sorted(sweep.index) == [(by, at, "end") for by in ("judge", "stand_in") for at in (1, 2)]
    assert sweep.index[sweep["chosen"]].item()[0] == "judge"
    assert sweep.loc["judge", ["necessity", "restoration"]].eq(1).all(axis=None)
    assert audits.value(first, "c", "necessity") == 1
    assert audits.value(first, "c", "separation", "none") == 1

    monkeypatch.setattr("circuitaudit.engine.replies.decode", None)
    monkeypatch.setattr("circuitaudit.engine.replies.generate", None)
    pd.testing.assert_frame_equal(audit({"regex": "r.d"})["estimates"], first["estimates"])

    notes = list((tmp_path / "results/.seals/twins").iterdir())
    assert main(["cache", "-d", str(tmp_path), "--clean"]) == 0
    assert notes and all(note.exists() for note in notes)
    other = CLAIM | {"model": "models/planted", "task": "t", "circuit": ["a0.h0"]}
    task = {"file": "red.txt", "against": "green.txt", "generate": 1, "judge": {"regex": "r"}}
    study = audits.write_study(tmp_path, {"c": other}, tasks={"t": task})
    assert main(["cache", str(study), "-d", str(tmp_path), "--clean"]) == 0
    assert not any(note.exists() for note in notes)


def test_das_agrees_with_transformer_lens(tmp_path):
    """On red against green in the planted model, at the last block's input."""
    from transformer_lens.tools.analysis import interchange

    planted.write_inputs(tmp_path)
    folder = tmp_path / "models/planted"
    model = load_backend("transformer_lens", folder).bridge
    tokenizer = AutoTokenizer.from_pretrained(folder)
    colours = ["red", "green"]
    classes = tokenizer.convert_tokens_to_ids(colours)
    targets = torch.arange(16) % 2

    def texts(kinds):
        rows = enumerate(kinds.tolist())
        written = [f"start filler{n} {colours[kind]}{n // 2} relay ask" for n, kind in rows]
        return tokenizer(written, return_tensors="pt").input_ids

    def logits(tokens, scale=1):
        return model(tokens)[:, -1, classes] * scale

    prompts, counterfactuals = texts(targets), texts(1 - targets)
    hook, ends = "blocks.2.hook_resid_pre", torch.full((16,), 4)
    sources = interchange.collect_activations(model, hook, prompts, logits, positions=ends)
    pairs = zip(prompts.tolist(), counterfactuals.tolist(), targets.tolist(), strict=True)
    encoded = [
        Prompt(tuple(one), tuple(other), ((classes[kind],),), ((classes[1 - kind],),))
        for one, other, kind in pairs
    ]
    alignment = Alignment(load_backend("incremental", folder), encoded, "logit_diff", 1024)
    at_the_end = Interchange(2, "end", sources)
    ours = [alignment.fit([at_the_end], 1, seed)[0] for seed in (0, 1)]

    def theirs(seed, scale):
        data = (counterfactuals, prompts, targets, partial(logits, scale=scale))
        settings = {"base_positions": ends, "source_positions": ends, "epochs": 100}
        return interchange.fit_das(model, hook, *data, rank=1, seed=seed, **settings).basis.T

    def cosine(one, other):
        return abs(float(one @ other.T))

    # Their cross-entropy saturates once the answer wins, so their seeds stop in different places.
    first, second = theirs(0, scale=1), theirs(1, scale=1)
    assert min(cosine(our, their) for our in ours for their in (first, second)) > cosine(
        first, second
    )
    # On small logits it is linear in the margin, which is what we train.
    unsaturated = theirs(0, scale=0.02)
    assert min(cosine(our, unsaturated) for our in ours) > 0.9999
