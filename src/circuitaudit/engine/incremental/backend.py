"""The incremental backend: it rebuilds the intact run, and runs each edit from there."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine.backend import (
    EMBEDDINGS,
    DirectPath,
    Edit,
    Index,
    LazySiteTensors,
    Mask,
    Opening,
    Output,
    PostNorm,
    Readout,
    Recorder,
    Sink,
    SiteKey,
    SiteTensors,
    SiteVectors,
    Tap,
    is_scale,
    left_padded,
    node_sites,
)
from circuitaudit.engine.edits.taps import fixed_taps, relaid
from circuitaudit.engine.footprint import UNEMBED_ROWS
from circuitaudit.engine.incremental.edge_pass import EdgePass
from circuitaudit.engine.incremental.node_pass import NodePass, Setting
from circuitaudit.engine.incremental.packing import (
    NO_TOKENS,
    PackedAttention,
    Parcel,
    Selection,
    SharedStarts,
    at_or_after,
    at_or_before,
)
from circuitaudit.engine.incremental.reading import IncrementalReading, Remember, edited_pass
from circuitaudit.engine.model.forward import Attention, Forward, attend, pattern
from circuitaudit.engine.model.layers import repeat_heads
from circuitaudit.engine.model.transformer import Block, Transformer

# Sites whose values go into a product or come out of one, and so need only the weights' dtype.
NARROW_KINDS = ("heads", "mlp", "neurons")


def rebuild(
    model: Transformer, recorded: SiteTensors, sequences: Sequence[Index]
) -> tuple[Index, SiteTensors]:
    """The rows of `recorded` that the sequences use, and for each of them the state of the run.

    That is the `stream` before each layer and after the last, and each layer's `memory`.
    """
    rows, first_use = np.unique(np.concatenate(sequences), return_index=True)
    positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])[first_use]
    sent = torch.from_numpy(positions).to(model.device)
    streams = _Replay(model, SiteVectors(recorded, rows[None])).streams()

    def state(site: SiteKey) -> Tensor:
        kind, layer = site
        if kind == "stream":
            return streams[layer]
        _, memory = Forward(model, positions=sent).project(model.blocks[layer], streams[layer])
        return memory.contiguous()

    layers = model.shape.layers
    sites = [("stream", layer) for layer in range(layers + 1)]
    sites += [("memory", layer) for layer in range(layers)]
    return rows, LazySiteTensors(sites, state)


class _Replay(Forward):
    """Skips attention and the MLPs, whose results were recorded."""

    def __init__(self, model: Transformer, recorded: SiteVectors) -> None:
        super().__init__(model)
        self._recorded = recorded

    def streams(self) -> list[Tensor]:
        streams = [self._value(EMBEDDINGS)]
        for block in self.model.blocks:
            streams.append(self.block(block, streams[-1]))
        return streams

    def heads(self, block: Block, stream: Tensor) -> Tensor:
        return self._value(("heads", block.layer))

    def mlp(self, block: Block, stream: Tensor) -> Tensor:
        return self._value(("mlp", block.layer))

    def _value(self, site: SiteKey) -> Tensor:
        return self._recorded.at(site)[0].float()


class IncrementalIntact:
    def __init__(
        self, model: Transformer, recorded: SiteTensors, sequences: Sequence[Index]
    ) -> None:
        self.model = model
        self._recorded_rows, self._state = rebuild(model, recorded, sequences)
        self._normalisers: dict[bytes, Tensor] = {}

    def start(self, tokens: Tensor, valid: Mask, recorded: SiteVectors) -> "IncrementalRun":
        rows = np.where(valid, np.searchsorted(self._recorded_rows, recorded.rows), 0)
        return IncrementalRun(self, valid, recorded, SiteVectors(self._state, rows))

    def normalisers(self, rows: Index) -> Tensor:
        """The intact run's, at some rows of its state.

        They are kept by the whole list, so that rounding never depends on what ran before.
        """
        key = rows.tobytes()
        if key not in self._normalisers:
            final = SiteVectors(self._state, rows[None]).at(("stream", self.model.shape.layers))
            self._normalisers[key] = _normalisers(self.model, self.model.final_norm(final[0]))
        return self._normalisers[key]


class IncrementalRun:
    def __init__(
        self, intact: IncrementalIntact, valid: Mask, recorded: SiteVectors, state: SiteVectors
    ) -> None:
        self.model = intact.model
        self._intact, self.valid, self._recorded, self._state = intact, valid, recorded, state
        self.lengths = valid.sum(1)
        self.texts = recorded.rows[np.arange(len(valid)), self.lengths - 1]  # numbers them

    def read(self, edit: Edit | None, readout: Readout) -> Output:
        model, norm, parcel = self.model, self.model.final_norm, Parcel(self.model.device)
        grid = self._grid(edit)
        edited = self._edited_pass(edit, grid, readout, parcel)
        # All that follows has a row for each distinct token that is read.
        tokens, row_of = np.unique(grid.original.ravel()[readout.tokens], return_inverse=True)
        read = Selection(tokens, edited.tokens if edited else NO_TOKENS, parcel)
        rows = parcel.add(row_of)
        picks = _Picks(readout, row_of, parcel) if readout.picks else None
        normalisers = None
        if picks and readout.normalised:
            normalisers = _Normalisers(self._state.rows.ravel()[tokens], read.is_held, parcel)

        final = ("stream", model.shape.layers)
        stream = read.or_intact(edited.run() if edited else None, self._state, final)
        scale = norm.scale(self._state.take(final, read.tokens()))
        normed = norm(stream, scale if edit and edit.frozen_norms else None)
        if picks is None:
            logits = model.logits(normed[rows()])
            values = logits.log_softmax(-1) if readout.normalised else logits
        else:
            values = picks.logits(model, normed)
            if normalisers:
                values = values - normalisers.of(self._intact, normed)[picks.rows()]
        heads = self._heads(edited, tokens, parcel)[rows()] if readout.heads else None
        return Output(values, heads, scale[rows()])

    def open(self, opening: Opening, length: int, remember: Remember) -> Tensor:
        """As `IncrementalReading.add` asks. What comes before the edit is the intact run's."""
        model, edit, parcel = self.model, opening.edit, Parcel(self.model.device)
        grid = self._grid(edit)
        places = grid.original.ravel()[left_padded(self.valid, opening.sequences, length)]
        first, changed = model.shape.layers, NO_TOKENS
        if edit:
            first, written = _footprint(edit)
            changed = np.intersect1d(places, np.flatnonzero(at_or_after(written & ~edit.unchanged)))
        every = Selection(places.ravel(), changed, parcel)
        ends = Selection(places[:, -1], changed, parcel)

        def remember_with(block: Block, live: Tensor | None) -> None:
            memory = self._state.take(("memory", block.layer), every.tokens())
            if edit and edit.edges is not None:
                memory = repeat_heads(memory, 2 * model.shape.heads)
            memory = memory if live is None else every.written_over(memory, live)
            remember(block, memory.unflatten(0, places.shape))

        for block in model.blocks[: first if len(changed) else None]:
            remember_with(block, None)
        stream = None
        if edit and len(changed):
            packed = PackedAttention(grid, changed, changed, self._state, parcel, edit.links)

            def attention(block: Block, queries: Tensor, memory: Tensor) -> Tensor:
                remember_with(block, memory[0])
                return packed(block, queries[0], memory[0])[None]

            stream = self._changed_stream(edit, changed[None], first, attention)[0]
        final = ("stream", model.shape.layers)
        scale = None
        if edit and edit.frozen_norms:
            scale = model.final_norm.scale(self._state.take(final, ends.tokens()))
        return model.final_norm(ends.or_intact(stream, self._state, final), scale)

    def _changed_stream(
        self, edit: Edit, tokens: Index, first: int, attention: Attention
    ) -> Tensor:
        """The last one of some tokens, [1, T], which go through the layers from `first` on."""
        model = self.model
        sent = torch.from_numpy(tokens[0]).to(model.device)
        frozen = [site for site in self._recorded.tables if edit.frozen_norms and is_scale(site)]
        taps = fixed_taps({site: self._recorded.take(site, sent)[None] for site in frozen})
        positions = sent[None] % self.valid.shape[1]
        edits, layers = [relaid(edit, tokens)], slice(first, None)
        forward = edited_pass(model, edits, taps, attention, positions, layers)
        return forward.run(self._state.take(("stream", first), sent)[None])

    def _grid(self, edit: Edit | None) -> SharedStarts:
        traits: list[Index | Mask] = []
        if edit:
            traits = [edit.values.rows, edit.unchanged, *edit.named]
        return SharedStarts(self.valid, self._state.rows, *traits)

    def _edited_pass(
        self, edit: Edit | None, grid: SharedStarts, readout: Readout, parcel: Parcel
    ) -> "NodePass | _PackedEdges | None":
        if edit is None:
            return None
        read = np.zeros_like(self.valid)
        read.flat[readout.tokens] = True
        setting = Setting(
            self.model, self._recorded, self._state, edit, grid, parcel, readout.heads
        )
        if edit.edges is None:
            return NodePass(setting, read)
        _, written = _footprint(edit)
        tokens = grid.distinct(at_or_before(read) & at_or_after(written & ~edit.unchanged))
        return _PackedEdges(setting, tokens) if len(tokens) else None

    def _heads(
        self, edited: "NodePass | _PackedEdges | None", tokens: Index, parcel: Parcel
    ) -> Tensor:
        kept = edited.heads if edited else {}
        by_layer = [kept.get(layer, (NO_TOKENS, None)) for layer in range(self.model.shape.layers)]
        selections = [Selection(tokens, held, parcel) for held, _ in by_layer]
        heads = [
            selections[layer].or_intact(values, self._recorded, ("heads", layer))
            for layer, (_, values) in enumerate(by_layer)
        ]
        return torch.stack(heads, dim=1)


def _footprint(edit: Edit) -> tuple[int, Mask]:
    """The first layer in or before which it writes, and the tokens at which it does."""
    if edit.edges is not None:
        everywhere = np.full_like(edit.unchanged, edit.edges.any())
        return 0, np.logical_or.reduce([everywhere, *(each.tokens for each in edit.placed_edges)])
    modules = edit.heads.any(-1) | edit.mlps
    layers = [*np.flatnonzero(modules.any((1, 2))), *(layer for _, layer in edit.rewrites)]
    written = np.any([modules.any(0), *(each.tokens for each in edit.rewrites.values())], axis=0)
    if edit.links:
        layers += edit.links.layers
        written |= edit.links.queries.any(-1)
    return int(min(layers, default=len(modules))), written


class _PackedEdges:
    """An edit of edges over some tokens. It answers as `NodePass` does."""

    def __init__(self, setting: Setting, tokens: Index) -> None:
        self.tokens = tokens
        self.heads: dict[int, tuple[Index, Tensor]] = {}
        self._setting = setting
        grid, parcel = setting.grid, setting.parcel
        self._sent = parcel.add(tokens)
        self._attention = PackedAttention(grid, tokens, tokens, setting.state, parcel)

    def run(self) -> Tensor:
        setting, tokens = self._setting, self._sent()
        taps: dict[SiteKey, Tap] = {}
        for block in setting.model.blocks:
            taps |= setting.frozen_norms(block, self._sent)
            if setting.keeps_heads:
                taps["heads", block.layer] = partial(self._keep_heads, block.layer)
        positions = tokens % setting.grid.length
        edges = EdgePass(setting.model, setting.edit, tokens, taps, self._attention, positions)
        return edges.run(setting.recorded.take(EMBEDDINGS, tokens))

    def _keep_heads(self, layer: int, heads: Tensor) -> Tensor:
        self.heads[layer] = self.tokens, heads
        return heads


class _Picks:
    """The distinct pairs of a token and a vocabulary id that a readout asks for."""

    def __init__(self, readout: Readout, row_of: Index, parcel: Parcel) -> None:
        assert readout.picks is not None
        rows, ids = row_of[readout.picks[0]], readout.picks[1]
        self.rows = parcel.add(rows)
        stride = int(ids.max()) + 1
        pairs, pair_of = np.unique(rows * stride + ids, return_inverse=True)
        self._pair_rows, self._pair_ids = map(parcel.add, np.divmod(pairs, stride))
        self._pair_of = parcel.add(pair_of)

    def logits(self, model: Transformer, normed: Tensor) -> Tensor:
        return model.picked_logits(normed[self._pair_rows()], self._pair_ids())[self._pair_of()]


class _Normalisers:
    """Unembeds only the tokens that changed. The others have the intact run's normalisers."""

    def __init__(self, state_rows: Index, is_changed: Mask, parcel: Parcel) -> None:
        self._is_changed = is_changed
        self._changed = parcel.add(np.flatnonzero(is_changed))
        self._state_rows, row_of = np.unique(state_rows, return_inverse=True)
        self._row_of = parcel.add(row_of)

    def of(self, intact: IncrementalIntact, normed: Tensor) -> Tensor:
        if self._is_changed.all():
            return _normalisers(intact.model, normed)
        normalisers = intact.normalisers(self._state_rows)[self._row_of()]
        changed = self._changed()
        return normalisers.index_copy_(0, changed, _normalisers(intact.model, normed[changed]))


def _normalisers(model: Transformer, normed: Tensor) -> Tensor:
    """The log of the softmax's denominator, for each row."""
    normalisers = normed.new_empty(len(normed))
    for first in range(0, len(normed), UNEMBED_ROWS):
        rows = slice(first, first + UNEMBED_ROWS)
        normalisers[rows] = model.logits(normed[rows]).logsumexp(-1)
    return normalisers


class IncrementalBackend:
    shares_tokens = True

    def __init__(self, model: Transformer) -> None:
        self.model, self.shape, self.device = model, model.shape, model.device
        self.takes_lanes = model.device == "cpu"
        self._block_scales = [norm.site for block in model.blocks for norm in block.norms]
        self.scales = [*self._block_scales, model.final_norm.site]

    @torch.no_grad()
    def record(
        self, tokens: Tensor, valid: Mask, sites: Sequence[SiteKey] = (), sink: Sink | None = None
    ) -> SiteVectors:
        model, parcel = self.model, Parcel(self.device)
        grid = SharedStarts(valid, tokens.numpy())
        distinct = grid.distinct(valid)
        recorder = Recorder(np.where(valid, np.searchsorted(distinct, grid.original), 0), sink)

        def keep(site: SiteKey, value: Tensor) -> Tensor:
            recorder.add(site, value.to(model.dtype) if site[0] in NARROW_KINDS else value)
            return value

        kept = [*node_sites(self.shape), *self._block_scales, *sites]
        taps: dict[SiteKey, Tap] = {site: partial(keep, site) for site in kept}
        attention = PackedAttention(grid, distinct, distinct, None, parcel)
        ids = parcel.add(tokens.numpy().ravel()[distinct])
        positions = parcel.add(distinct % grid.length)
        Forward(model, taps, attention, positions()).run(model.embed(ids(), positions()))
        return recorder.vectors

    @torch.no_grad()
    def resume(self, tables: SiteTensors, sequences: Sequence[Index]) -> IncrementalIntact:
        return IncrementalIntact(self.model, tables, sequences)

    def begin(self, openings: Sequence[Opening], room: int) -> IncrementalReading:
        runs = [(cast(IncrementalRun, each.run), each) for each in openings]
        lengths = np.concatenate([run.lengths[each.sequences] for run, each in runs])
        texts = np.concatenate([run.texts[each.sequences] for run, each in runs])
        lowest = min((_footprint(each.edit)[0] for each in openings if each.edit), default=None)
        reading = IncrementalReading(self.model, texts, lengths, room, lowest)
        for run, each in runs:
            reading.add(len(each.sequences), partial(run.open, each))
            if each.edit and each.edit.links:
                places = left_padded(run.valid, each.sequences, int(lengths.max()))
                reading.links = each.edit.links.relaid(places)
        return reading

    @torch.no_grad()
    def patterns(self, tokens: Tensor, valid: Mask) -> Tensor:
        patterns = []

        def watched(block: Block, queries: Tensor, memory: Tensor) -> Tensor:
            patterns.append(pattern(block, queries, memory))
            return attend(block, queries, memory)

        Forward(self.model, attention=watched).run(self.model.embed(tokens))
        return torch.stack(patterns)

    def mlp_out(self, layer: int) -> Tensor:
        return self.model.blocks[layer].mlp_out.weight

    def direct_path(self) -> DirectPath | None:
        model, norm = self.model, self.model.final_norm
        outs = [block.attention_out.weight for block in model.blocks]
        post_norms = [
            PostNorm(post_norm.gain, post_norm.epsilon, block.attention_out.bias)
            for block in model.blocks
            if (post_norm := block.attention_post_norm)
        ]
        cap = model.architecture.logit_cap
        return DirectPath(outs, norm.gain, norm.centred, model.unembedding, post_norms, cap)
