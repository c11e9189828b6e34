"""The prompts that the report shows: token by token, and those where the circuit does worst."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan

import numpy as np
import pandas as pd

from circuitaudit.analysis.cross_entropy import band
from circuitaudit.report.cells import Grid
from circuitaudit.report.characters import shortened
from circuitaudit.report.results import ClaimResults
from circuitaudit.wording import number

MOST_TOKENS = 128  # of one prompt: a corpus window
TOKEN_CHARACTERS, PROMPT_CHARACTERS = 25, 400
SHADES = {"not necessary": 0, "minor": 1, "significant": 2, "critical": 3}


@dataclass(frozen=True)
class Token:
    text: str
    delta: str = ""
    shade: str = ""
    is_answer: bool = False


@dataclass(frozen=True)
class Passage:
    prompt_id: int
    tokens: list[Token]
    left_out: int  # tokens, from its start


@dataclass(frozen=True)
class MethodView:
    method: str
    spread: list[Passage]  # the same prompts under every method
    most_hurt: list[Passage]
    worst: Grid


@dataclass(frozen=True)
class CorpusView:
    corpus: str
    method: str
    windows: int
    most_hurt: list[Passage]


def method_views(results: ClaimResults, count: int) -> Iterator[MethodView]:
    tokens, scores = results["ce_tokens"], results["prompt_scores"]
    ids = np.unique(tokens["prompt_id"])
    spread = ids[np.linspace(0, len(ids) - 1, min(count, len(ids))).round().astype(int)].tolist()
    for method in results.methods:
        ablated = tokens[tokens["method"] == method]
        hurt = _most_hurt(ablated[ablated["is_answer"]], (count + 1) // 2)
        worst = _worst(scores, method, count)
        yield MethodView(method, _passages(ablated, spread), _passages(ablated, hurt), worst)


def corpus_views(results: ClaimResults) -> Iterator[CorpusView]:
    for (corpus, method), tokens in results["corpus_tokens"].groupby(
        ["corpus", "method"], sort=False
    ):
        most_hurt = _passages(tokens, _most_hurt(tokens, 1))
        yield CorpusView(str(corpus), str(method), tokens["prompt_id"].nunique(), most_hurt)


def _most_hurt(tokens: pd.DataFrame, count: int) -> list[int]:
    means = tokens.groupby("prompt_id")["ce_delta"].mean()
    return means.sort_values(ascending=False, kind="stable").index[:count].tolist()


def _passages(tokens: pd.DataFrame, ids: list[int]) -> list[Passage]:
    chosen = tokens[tokens["prompt_id"].isin(ids)].sort_values("position")
    found: dict[int, list[Token]] = {}
    columns = ("prompt_id", "first_token", "token", "ce_delta", "is_answer")
    for prompt_id, first, token, delta, is_answer in zip(
        *(chosen[column].tolist() for column in columns), strict=True
    ):
        passage = found.setdefault(prompt_id, [Token(_piece(first))])
        passage.append(Token(_piece(token), number(delta), _shade(delta), is_answer))
    return [Passage(i, found[i][-MOST_TOKENS:], max(0, len(found[i]) - MOST_TOKENS)) for i in ids]


def _piece(token: str) -> str:
    return shortened(token.replace("\n", "\\n"), TOKEN_CHARACTERS)


def _shade(delta: float) -> str:
    level = 0 if isnan(delta) else SHADES[str(band(abs(delta)))]
    return f"{'up' if delta > 0 else 'down'}{level}" if level else ""


def _worst(scores: pd.DataFrame, method: str, count: int) -> Grid:
    """Ordered as the worst tenth is chosen: a score that is not finite is worst of all."""
    runs = {
        "intact": "Model",
        "isolation": "Circuit alone",
        "knockout": "Circuit ablated",
        "kl_divergence": "KL",
    }
    scores = scores[scores["run"].isin(list(runs)) & scores["method"].isin([method, "none"])]
    wide = scores.pivot(index="prompt_id", columns="run", values="score")
    # A direction that is everywhere never runs alone, so no prompt is worst.
    shortfall = wide["isolation"] - wide["intact"] if "isolation" in wide else wide["intact"][:0]
    ids = shortfall.sort_values(kind="stable", na_position="first").index[:count]
    prompts = scores[scores["run"] == "intact"].set_index("prompt_id")["prompt"]
    measured = [run for run in runs if run in wide]
    rows = [
        [str(i), shortened(prompts[i], PROMPT_CHARACTERS), *(number(wide[r][i]) for r in measured)]
        for i in ids
    ]
    return Grid(["#", "Prompt", *(runs[run] for run in measured)], rows)
