"""What the TransformerLens and nnsight backends share: a library's model, with checked sites."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from circuitaudit.engine.backend import (
    DirectPath,
    Edit,
    Index,
    Links,
    Mask,
    Opening,
    Output,
    Readout,
    Recorder,
    Sink,
    SiteKey,
    SiteTensors,
    SiteVectors,
    Tap,
    left_padded,
    node_sites,
)
from circuitaudit.engine.edits.taps import fixed_taps, relaid, stacked_taps
from circuitaudit.engine.footprint import UNEMBED_ROWS
from circuitaudit.engine.model.forward import QUERY_CHUNK
from circuitaudit.engine.model.transformer import soft_cap
from circuitaudit.errors import AuditError
from circuitaudit.models.config import Shape

PROBE_TOKENS = 6
# As a share of the length of the longest vector that a token's stream has held.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}


@contextmanager
def attention_in_chunks(queries_at_once: int) -> Iterator[None]:
    """The model's own attention function, on so many queries and rows of the mask at a time."""

    def attend(
        module: Any, queries: Tensor, keys: Tensor, values: Tensor, *rest: Any, **options: Any
    ) -> Any:
        mask = rest[0] if rest else options.pop("attention_mask")
        own = sys.modules[type(module).__module__].eager_attention_forward
        start, chunks = mask.keywords["q_offset"], []
        for asking in queries.split(queries_at_once, dim=2):
            rows = mask(q_offset=start, q_length=asking.shape[2]).to(asking.device)
            chunks.append(own(module, asking, keys, values, rows, *rest[1:], **options)[0])
            start = start + asking.shape[2]
        return torch.cat(chunks, dim=1), None

    ALL_ATTENTION_FUNCTIONS["eager"] = attend
    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = partial(partial, eager_mask)  # it is made later
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["eager"], ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def probe_tokens(backend: "HookedBackend") -> Tensor:
    return torch.arange(1, 1 + min(PROBE_TOKENS, backend.shape.context))[None]


def check_sites(backend: "HookedBackend") -> None:
    _check_sum(backend)
    _check_heads(backend)


def _check_sum(backend: "HookedBackend") -> None:
    """The MLPs are halved, so that a hook that can be read and not written fails as well."""
    layers = backend.shape.layers
    streams = [("stream", layer) for layer in range(layers + 1)]
    mlps = backend.by_layer("mlp")
    halved: dict[SiteKey, Tap] = dict.fromkeys(mlps, lambda value: value / 2)
    terms = [*backend.by_layer("attention"), *mlps, *backend.by_layer("beside")]
    keep = [*streams, *terms]
    _, seen = backend.forward(probe_tokens(backend), halved, keep)
    if not all(value.isfinite().all() for value in seen.values()):
        raise AuditError(
            "the model's activations are not finite, even on a probe of a few tokens. Its weights "
            "hold NaN or overflow: download or save the model again."
        )
    total = seen["stream", 0].float()
    longest = total.norm(dim=-1)
    for layer in range(layers if terms else 0):
        total = total + sum(seen[site].float() for site in terms if site[1] == layer)
        total = total * backend.stream_factor(layer)
        stream = seen["stream", layer + 1].float()
        longest = torch.maximum(longest, stream.norm(dim=-1))
        if ((total - stream).norm(dim=-1) > TOLERANCES[backend.dtype] * longest).any():
            raise backend.refusal(
                f"after layer {layer}, its residual stream is not the sum of the embedding and of "
                "what attention and the MLPs add. It normalises or scales the stream itself, or "
                "adds something else to it, so a node has no value that could be ablated"
            )


def _check_heads(backend: "HookedBackend") -> None:
    """With every head at zero, attention can add only a bias, the same at each token."""
    zeroed: dict[SiteKey, Tap] = dict.fromkeys(backend.by_layer("heads"), torch.zeros_like)
    _, seen = backend.forward(probe_tokens(backend), zeroed, backend.by_layer("attention"))
    for (_, layer), added in seen.items():
        if not torch.allclose(added, added[:, :1], rtol=TOLERANCES[backend.dtype], atol=1e-6):
            raise backend.refusal(
                f"in layer {layer}, attention adds more to the residual stream than its heads do"
            )


class HookedBackend(ABC):
    shape: Shape
    device: str
    dtype: torch.dtype
    norms: int  # how many `scale` sites it has; the final norm's is the last
    takes_lanes = False  # hooks belong to the one model
    shares_tokens = False

    @abstractmethod
    def _forward(self, tokens: Tensor, taps: dict[SiteKey, Tap], **inputs: Any) -> Tensor:
        """The logits. A tap's result takes the place of its site's value.

        `inputs` go to transformers' model, and hold `logits_to_keep`.
        """

    @abstractmethod
    def _direct_path(self) -> DirectPath | None: ...

    @abstractmethod
    def edge_taps(self, edit: Edit, scales: list[Tensor] | None) -> dict[SiteKey, Tap]: ...

    def _linked(self, links: Links, is_token: Tensor | None) -> AbstractContextManager[None]:
        """For one pass. `is_token`, [B, T], is given where padding is on the left."""
        raise AuditError("this backend cannot edit attention links.")

    def stream_factor(self, layer: int) -> float:
        """What a block multiplies the whole stream by, as it ends."""
        return 1.0

    def new_cache(self) -> Any:
        return transformers.DynamicCache()

    def refusal(self, reason: str) -> AuditError:
        return AuditError(f"a model of type {self.shape.model_type} cannot be audited: {reason}.")

    def forward(
        self,
        tokens: Tensor,
        taps: dict[SiteKey, Tap],
        keep: Sequence[SiteKey],
        last: int = 1,
        links: Links | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, dict[SiteKey, Tensor]]:
        """The logits, and the values of the sites to `keep`, after their taps."""
        seen: dict[SiteKey, Tensor | None] = {}

        def watched(site: SiteKey, value: Tensor) -> Tensor:
            self._check_width(site, value.shape[-1])
            value = taps[site](value) if site in taps else value
            seen[site] = value if site in keep else None
            return value

        sites = {*taps, *keep}
        hooks: dict[SiteKey, Tap] = {site: partial(watched, site) for site in sites}
        for kind, layer in sites:
            if kind == "middle" and not self.shape.parallel:
                _route_middle(hooks, layer)
        attention: AbstractContextManager[None] = nullcontext()
        needs_pattern = any(kind == "pattern" for kind, _ in sites)
        if links:
            attention = self._linked(links, inputs.get("attention_mask"))
        elif tokens.shape[1] > QUERY_CHUNK and not needs_pattern and self._attends_in_chunks:
            attention = attention_in_chunks(QUERY_CHUNK)
        with torch.no_grad(), attention:
            inputs |= {"logits_to_keep": last, "use_cache": bool(inputs)}
            logits = self._forward(tokens.to(self.device), hooks, **inputs)[:, -last:]
        if silent := sites - set(seen):
            kind, number = min(silent)
            raise self.refusal(
                f"the hook on {kind} {number} never fired, so it has no such site, or the library "
                "does not expose it"
            )
        return logits, {site: value for site, value in seen.items() if value is not None}

    @cached_property
    def _attends_in_chunks(self) -> bool:
        """A model with attention code of its own needs the whole mask."""
        tokens = probe_tokens(self)
        expected = self.forward(tokens, {}, [], last=tokens.shape[1])[0]
        try:
            with attention_in_chunks(PROBE_TOKENS // 2):
                found = self.forward(tokens, {}, [], last=tokens.shape[1])[0]
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except (TypeError, AttributeError, LookupError, ValueError, RuntimeError):
            return False
        return bool((found - expected).norm() <= TOLERANCES[self.dtype] * expected.norm())

    def _check_width(self, site: SiteKey, width: int) -> None:
        kind, layer = site
        if kind in ("heads", "neurons") and width != (expected := self.shape.width_at(*site)):
            raise self.refusal(
                f"the {kind} of layer {layer} are {width} wide, and its config says {expected}"
            )

    def by_layer(self, kind: str) -> list[SiteKey]:
        return [(kind, layer) for layer in range(self.shape.layers) if self.shape.has(kind, layer)]

    @property
    def scales(self) -> list[SiteKey]:
        return [("scale", norm) for norm in range(self.norms)]

    def taps_of(self, edits: Sequence[Edit], scales: SiteTensors | None) -> dict[SiteKey, Tap]:
        """As `Reading.read` takes them."""
        if edits and edits[0].edges is not None:
            in_order = [scales[site] for site in self.scales] if scales else None
            return self.edge_taps(edits[0], in_order) | fixed_taps(scales or {})
        return stacked_taps(edits) | fixed_taps(scales or {})

    def begin(self, openings: Sequence[Opening], room: int) -> "HookedReading":
        if not self.caches_rightly:
            raise self.refusal(
                "with a key-value cache and padding, which replies need, it gives other logits"
            )
        return HookedReading(self, openings)

    @cached_property
    def caches_rightly(self) -> bool:
        """Of a long and a short prompt, which go on by one token and then by two."""
        tokens = probe_tokens(self)
        length = tokens.shape[1]
        starts = np.arange(length - 3) < np.array([[length - 3], [1]])
        run = HookedRun(self, tokens[:, :-3].repeat(2, 1), starts)
        later = torch.tensor([[-3, -2, -1], [1, 2, 3]])
        try:
            reading = HookedReading(self, [Opening(run, np.arange(2))])
            found = torch.cat([reading.read(tokens[0, at]) for at in later.split([1, 2], 1)], 1)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except (TypeError, AttributeError, LookupError, ValueError, RuntimeError):
            return False  # its state is of another kind
        expected = self.forward(tokens, {}, [], last=length)[0][0, later].float()
        difference = (found.float() - expected).norm()
        return bool(difference <= 10 * TOLERANCES[self.dtype] * expected.norm())

    def record(
        self, tokens: Tensor, valid: Mask, sites: Sequence[SiteKey] = (), sink: Sink | None = None
    ) -> SiteVectors:
        recorder = Recorder(np.arange(valid.size).reshape(valid.shape), sink)
        _, seen = self.forward(tokens, {}, [*node_sites(self.shape), *sites])
        for site in list(seen):
            recorder.add(site, seen.pop(site).flatten(0, 1))
        return recorder.vectors

    def resume(self, tables: SiteTensors, sequences: Sequence[Index]) -> "HookedIntact":
        return HookedIntact(self)

    def patterns(self, tokens: Tensor, valid: Mask) -> Tensor:
        _, seen = self.forward(tokens, {}, self.by_layer("pattern"))
        return torch.stack([seen[site] for site in self.by_layer("pattern")]).float()

    @abstractmethod
    def mlp_out(self, layer: int) -> Tensor: ...

    def direct_path(self) -> DirectPath | None:
        return self._checked_path

    @cached_property
    def _checked_path(self) -> DirectPath | None:
        """Tries the weights on a probe. Differences between its tokens are free of the biases."""
        if (path := self._direct_path()) is None:
            return None
        tokens = probe_tokens(self)
        ends = [("stream", self.shape.layers), ("final_stream", 0), ("final_normed", 0)]
        keep = [*self.by_layer("heads"), *self.by_layer("attention"), *ends]
        logits, seen = self.forward(tokens, {}, keep, last=tokens.shape[1])
        ids = tokens[0].to(logits.device)
        unembedded = seen["final_normed", 0].float() @ path.unembedding[ids].float().T
        unembedded = soft_cap(unembedded, path.logit_cap)
        pairs = [(unembedded, logits[..., ids]), (seen[ends[0]], seen[ends[1]])]
        for layer, weight in enumerate(path.attention_out):
            heads = seen["heads", layer].float()
            added = heads @ weight.float().T
            if path.post_norms and (bias := path.post_norms[layer].projection_bias) is not None:
                added = added + bias
            pairs.append((added * path.post_norm_factor(layer, heads), seen["attention", layer]))
        tolerance = 10 * TOLERANCES[self.dtype]
        for ours, theirs in pairs:
            ours, theirs = ours.float().diff(dim=1), theirs.float().diff(dim=1)
            if ours.shape != theirs.shape or (ours - theirs).norm() > tolerance * theirs.norm():
                return None
        return path


def _route_middle(hooks: dict[SiteKey, Tap], layer: int) -> None:
    """Reaches the stream between attention and the MLP through what attention adds.

    A block keeps that stream in a local variable, which a hook on the MLP's norm cannot write.
    """
    on_middle = hooks.pop(("middle", layer))
    on_stream = hooks.get(("stream", layer), unchanged)
    on_attention = hooks.get(("attention", layer), unchanged)
    streams: list[Tensor] = []

    def remember(stream: Tensor) -> Tensor:
        streams.append(on_stream(stream))
        return streams[0]

    def add_change(added: Tensor) -> Tensor:
        added = on_attention(added)
        middle = streams.pop() + added
        return added + (on_middle(middle.clone()) - middle)

    hooks["stream", layer] = remember
    hooks["attention", layer] = add_change


def unchanged(value: Tensor) -> Tensor:
    return value


class HookedIntact:
    """A library runs the whole model for every edit, so nothing is kept."""

    def __init__(self, backend: "HookedBackend") -> None:
        self._backend = backend

    def start(self, tokens: Tensor, valid: Mask, recorded: SiteVectors) -> "HookedRun":
        return HookedRun(self._backend, tokens, valid)


class HookedRun:
    def __init__(self, backend: "HookedBackend", tokens: Tensor, valid: Mask) -> None:
        self.backend, self.tokens, self.valid = backend, tokens, valid

    @cached_property
    def _scales(self) -> SiteTensors:
        return self.backend.forward(self.tokens, {}, self.backend.scales)[1]

    def read(self, edit: Edit | None, readout: Readout) -> Output:
        backend, length = self.backend, self.tokens.shape[1]
        sequence, position = np.divmod(readout.tokens, length)
        keep = backend.by_layer("heads") if readout.heads else []
        taps = backend.taps_of([edit], self._scales if edit.frozen_norms else None) if edit else {}
        last, links = int(length - position.min()), edit.links if edit else None
        logits, seen = backend.forward(self.tokens, taps, keep, last, links)
        values = _read_out(logits, sequence, position - length, readout)
        if not readout.heads:
            return Output(values)
        heads = torch.stack([seen[site][sequence, position] for site in keep], 1)
        return Output(values, heads, self._scales[backend.scales[-1]][sequence, position].float())


def _read_out(logits: Tensor, sequence: Index, position: Index, readout: Readout) -> Tensor:
    """Where a few logits are picked, no copy is made of them all."""
    if not readout.picks:
        values = logits[sequence, position].float()
        return values.log_softmax(-1) if readout.normalised else values
    tokens, ids = readout.picks
    values = logits[sequence[tokens], position[tokens], ids].float()
    if not readout.normalised:
        return values
    parts = (slice(first, first + UNEMBED_ROWS) for first in range(0, len(sequence), UNEMBED_ROWS))
    normalisers = [logits[sequence[part], position[part]].float().logsumexp(-1) for part in parts]
    return values - torch.cat(normalisers)[tokens]


class HookedReading:
    """With transformers' own cache, and its padding on the left."""

    def __init__(self, backend: "HookedBackend", openings: Sequence[Opening]) -> None:
        self._backend = backend
        runs = [(cast(HookedRun, each.run), each) for each in openings]
        lengths = np.concatenate([run.valid[each.sequences].sum(1) for run, each in runs])
        longest = int(lengths.max())
        texts, edits = [], []
        for run, each in runs:
            places = left_padded(run.valid, each.sequences, longest)
            texts.append(run.tokens.flatten()[places])
            edits += [relaid(each.edit, places)] if each.edit else []
        tokens = torch.cat(texts)
        is_token = np.arange(longest) >= longest - lengths[:, None]
        self._mask = torch.from_numpy(is_token).long().to(backend.device)
        self._cache = backend.new_cache()
        self._links: Links | None = None  # of all the tokens so far
        scales = None
        if edits and edits[0].frozen_norms:
            _, scales = self._forward(tokens, {}, backend.scales)
            self._cache = backend.new_cache()
        self._links = edits[0].links if edits else None
        self._first, _ = self._forward(tokens, backend.taps_of(edits, scales))

    def first_logits(self) -> Tensor:
        return self._first[:, 0]

    def read(
        self, tokens: Tensor, edits: Sequence[Edit] = (), scales: SiteTensors | None = None
    ) -> Tensor:
        has_mixers = any(block.is_mixer for block in self._backend.shape.blocks)
        if has_mixers and tokens.shape[1] > 1:  # Mamba forgets its state if it is given several
            assert not edits
            return torch.cat([self.read(token) for token in tokens.split(1, dim=1)], dim=1)
        self._lengthen(tokens)
        self._links = self._links and self._links.followed_by(edits[0].links)
        return self._forward(tokens, self._backend.taps_of(edits, scales), last=tokens.shape[1])[0]

    def watch(self, tokens: Tensor, sites: Sequence[SiteKey]) -> SiteTensors:
        self._lengthen(tokens)
        return self._forward(tokens, {}, sites)[1]

    def keep(self, sequences: Index) -> None:
        kept = torch.from_numpy(sequences).to(self._mask.device)
        self._mask = self._mask[kept]
        self._links = self._links and self._links.of(sequences)
        self._cache.reorder_cache(kept)

    def _lengthen(self, tokens: Tensor) -> None:
        self._mask = torch.nn.functional.pad(self._mask, (0, tokens.shape[1]), value=1)

    def _forward(
        self, tokens: Tensor, taps: dict[SiteKey, Tap], keep: Sequence[SiteKey] = (), last: int = 1
    ) -> tuple[Tensor, SiteTensors]:
        return self._backend.forward(
            tokens,
            taps,
            keep,
            last,
            self._links,
            past_key_values=self._cache,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
        )
