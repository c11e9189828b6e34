"""Which tokens an edit of nodes makes each layer compute: those that both change and are read."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from circuitaudit.engine.backend import Edit, Index, Mask
from circuitaudit.engine.packing import Grid, at_or_after, at_or_before


@dataclass(frozen=True)
class StreamWork:
    """A rewrite of the stream before a layer, or after the last."""

    layer: int
    tokens: Index  # whose stream may differ from the intact one after it


@dataclass(frozen=True)
class BlockWork:
    layer: int
    tokens: Index  # that go through the block
    queries: Index  # those of them whose attention is computed again
    projected: Index  # the queries, and the changed tokens that they attend to
    mlp_tokens: Index  # those of `tokens` whose MLP is computed again


def schedule(
    edit: Edit, grid: Grid, read: Mask, parallel: bool
) -> Iterator[StreamWork | BlockWork]:
    layers = len(edit.mlps)
    heads_edited = edit.heads.sum(-1)
    attends = heads_edited < edit.heads.shape[-1]  # by layer and token: is any head live?
    needed = [read]  # the tokens whose stream is used, before each layer and after the last
    for layer in reversed(range(layers)):
        needed.insert(0, needed[0] | at_or_before(needed[0] & attends[layer]))

    dirty = np.zeros_like(read)  # the tokens whose stream may differ from the intact one
    for layer in range(layers + 1):
        if rewrite := edit.rewrites.get(("stream", layer)):
            dirty = dirty | (rewrite.tokens & ~edit.unchanged)
            yield StreamWork(layer, grid.distinct(dirty & needed[layer]))
        if layer == layers:
            return
        rewritten = {
            kind: rewrite.tokens
            for (kind, number), rewrite in edit.rewrites.items()
            if number == layer and kind != "stream"
        }
        edited = np.any([heads_edited[layer] > 0, edit.mlps[layer], *rewritten.values()], axis=0)
        queries = at_or_after(dirty) & attends[layer]
        changed = dirty | queries | (edited & ~edit.unchanged)
        used = needed[layer + 1]
        if "neurons" in rewritten or "mlp" in rewritten:
            runs_mlp = changed
        else:
            runs_mlp = (dirty if parallel else changed) & ~edit.mlps[layer]
        if changed.any():
            projected = (queries & used) | (dirty & at_or_before(queries & used))
            yield BlockWork(
                layer,
                tokens=grid.distinct(changed & used),
                queries=grid.distinct(queries & used),
                projected=grid.distinct(projected),
                mlp_tokens=grid.distinct(runs_mlp & used),
            )
        dirty = changed
