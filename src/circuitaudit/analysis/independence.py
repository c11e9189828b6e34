"""How much separate evidence a table of prompts holds."""

from collections import defaultdict

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def units(prompts: pd.DataFrame) -> NDArray[np.int64]:
    """Numbers each row's unit: its cluster, or its prompt where there are under two clusters.

    Repeats of a prompt are one unit whatever their labels, so they take the first one's cluster.
    """
    prompt_of_row = _prompt_numbers(prompts)
    _, first_rows = np.unique(prompt_of_row, return_index=True)
    clusters = prompts["cluster"].to_numpy()[first_rows[prompt_of_row]]
    labels, cluster_of_row = np.unique(clusters, return_inverse=True)
    return cluster_of_row if len(labels) > 1 else prompt_of_row


def unit_name(prompts: pd.DataFrame) -> str:
    is_by_prompt = len(np.unique(units(prompts))) == len(distinct_prompts(prompts))
    return "prompt" if is_by_prompt else "cluster"


def distinct_prompts(prompts: pd.DataFrame) -> set[tuple[int, ...]]:
    return set(_as_tuples(prompts["tokens"]))


def shared_prompts(control: pd.DataFrame, task: pd.DataFrame) -> float:
    """The share of a control's distinct prompts that the task has too."""
    known_tokens = distinct_prompts(task)
    known_texts = set(task["prompt"])  # the same text may have BOS in only one of the two
    texts = dict(zip(_as_tuples(control["tokens"]), control["prompt"], strict=True))
    shared = [tokens in known_tokens or text in known_texts for tokens, text in texts.items()]
    return float(np.mean(shared))


def single_counterfactual_share(prompts: pd.DataFrame) -> float:
    """The share of rows whose mean group has one distinct counterfactual.

    For those rows, the group's mean is the row's own counterfactual.
    """
    groups = list(zip(prompts["template"], map(len, prompts["tokens"]), strict=True))
    counterfactuals = defaultdict[object, set[tuple[int, ...]]](set)
    for group, tokens in zip(groups, _as_tuples(prompts["counterfactual"]), strict=True):
        counterfactuals[group].add(tokens)
    return float(np.mean([len(counterfactuals[group]) == 1 for group in groups]))


def _prompt_numbers(prompts: pd.DataFrame) -> NDArray[np.int64]:
    numbers: dict[tuple[int, ...], int] = {}
    found = [numbers.setdefault(tokens, len(numbers)) for tokens in _as_tuples(prompts["tokens"])]
    return np.array(found, dtype=np.int64)


def _as_tuples(column: pd.Series) -> list[tuple[int, ...]]:
    return [tuple(tokens.tolist()) for tokens in column]
