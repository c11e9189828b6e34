"""Tokenised prompts as a table. A row's number is its `prompt_id` in every other table."""

import pandas as pd

from circuitaudit.tasks.prompts import Prompt, Prompts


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
            tuple(row["other_spelling"].tolist()),
        )
        for row in table.to_dict("records")
    )
    return Prompts(rows, table["metric"].iloc[0], bool(table["has_counterfactual"].iloc[0]))
