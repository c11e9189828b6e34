"""Tokenised prompts as a table. A row's number is its `prompt_id` in every other table."""

from functools import cache
from typing import TYPE_CHECKING

import pandas as pd

from circuitaudit.tasks.prompts import Choice, Prompt, Prompts

if TYPE_CHECKING:
    from circuitaudit.models.tokenizer import Tokenizer


def to_table(prompts: Prompts, tokenizer: "Tokenizer") -> pd.DataFrame:
    piece = cache(tokenizer.piece)

    def pieces(choice: Choice) -> list[str]:
        """One for each predicted step; a set is one step."""
        if len(choice) > 1:
            return ["|".join(piece(member[0]) for member in choice)]
        return [piece(token) for member in choice for token in member]

    return pd.DataFrame(
        {
            "prompt": row.text,
            "template": row.template,
            "cluster": row.cluster or "",
            "tokens": row.tokens,
            "counterfactual": row.counterfactual,
            "answer": row.answer,
            "foil": row.foil,
            "position_names": list(row.positions),
            "position_indices": list(row.positions.values()),
            "pieces": pieces((row.tokens,)) + pieces(row.answer),
            "metric": prompts.metric,
            "has_counterfactual": prompts.has_counterfactuals,
        }
        for row in prompts.rows
    )


def from_table(table: pd.DataFrame) -> Prompts:
    rows = tuple(
        Prompt(
            tuple(row["tokens"].tolist()),
            tuple(row["counterfactual"].tolist()),
            tuple(tuple(member.tolist()) for member in row["answer"]),
            tuple(tuple(member.tolist()) for member in row["foil"]),
            row["template"],
            row["cluster"] or None,
            dict(zip(row["position_names"], row["position_indices"].tolist(), strict=True)),
            row["prompt"],
        )
        for row in table.to_dict("records")
    )
    return Prompts(rows, table["metric"].iloc[0], bool(table["has_counterfactual"].iloc[0]))
