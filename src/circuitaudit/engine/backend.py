"""The interface that every backend implements. B sequences of T tokens, padded on the right.

A token is named by its index in the flattened [B, T].
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from circuitaudit.circuits.bases import KEYS_VALUES
from circuitaudit.models.config import Shape

Mask = NDArray[np.bool_]
Index = NDArray[np.int64]
# A kind and a number, which is the layer where the kind has one. `forward.py` shows where each is.
SiteKey = tuple[str, int]
Tap = Callable[[Tensor], Tensor]
SiteTensors = Mapping[SiteKey, Tensor]  # each [rows, the site's width]
EMBEDDINGS: SiteKey = ("embeddings", 0)


def node_sites(shape: Shape) -> list[SiteKey]:
    """Those that every recording holds."""
    layers = range(shape.layers)
    sites = [(kind, layer) for layer in layers for kind in ("heads", "mlp")]
    return [EMBEDDINGS, *(site for site in sites if shape.has(*site))]


def is_scale(site: SiteKey) -> bool:
    """Whether it holds what a norm divides by."""
    return site[0].startswith("scale")


def left_padded(valid: Mask, sequences: Index, length: int) -> Index:
    """[sequences, length]: their tokens, moved to the right. The first is repeated as padding."""
    padding = length - valid[sequences].sum(1, keepdims=True)
    tokens: Index = valid.shape[1] * sequences[:, None] + (np.arange(length) - padding).clip(min=0)
    return tokens


class SiteVectors:
    """A vector for each token of a batch, at some sites. Tokens with equal vectors share a row."""

    def __init__(self, tables: SiteTensors, rows: Index) -> None:
        self.tables = tables
        self.rows = rows  # [B, T]
        self._sent: Tensor | None = None

    def take(self, site: SiteKey, tokens: Tensor) -> Tensor:
        """[tokens, the site's width]."""
        table = self.tables[site]
        return table.index_select(0, self._rows_beside(table).index_select(0, tokens))

    def at(self, site: SiteKey) -> Tensor:
        """[B, T, the site's width]."""
        table = self.tables[site]
        if len(table) == 1:  # on a GPU, a gather's gradient is summed in no fixed order
            return table.repeat(*self.rows.shape, 1)
        return table.index_select(0, self._rows_beside(table)).unflatten(0, self.rows.shape)

    def _rows_beside(self, table: Tensor) -> Tensor:
        if self._sent is None:
            self._sent = torch.from_numpy(self.rows.flatten()).to(table.device)
        return self._sent


Sink = Callable[[SiteKey, SiteVectors], None]


class Recorder:
    """Gathers what `Backend.record` gives."""

    def __init__(self, rows: Index, sink: Sink | None) -> None:
        self._tables: dict[SiteKey, Tensor] = {}
        self.vectors = SiteVectors(self._tables, rows)
        self._sink = sink

    def add(self, site: SiteKey, table: Tensor) -> None:
        self._tables[site] = table
        if self._sink:
            self._sink(site, self.vectors)
            del self._tables[site]


class Rewrite(Protocol):
    """Changes the vectors at one site, as a function of the live ones.

    What it does to a token may depend on the token's position, on its position names and on its
    replacement values, but not on its sequence: a start that sequences share is computed once.
    """

    @property
    def tokens(self) -> Mask:
        """[B, T]: where it writes."""

    @property
    def reads(self) -> SiteKey | None:
        """An earlier site of the same block whose vectors it needs too."""

    def __call__(self, value: Tensor, read: Tensor | None, tokens: Tensor) -> Tensor:
        """The new vectors of some of its tokens."""


@dataclass(frozen=True)
class Links:
    """Which keys each head reads otherwise, at which queries. A route is two sets of positions."""

    heads: Mask  # [layers, heads, routes]
    queries: Mask  # [B, T, routes]
    keys: Mask  # [B, T, routes]
    values: SiteVectors | None  # None blocks the links

    @property
    def layers(self) -> list[int]:
        return np.flatnonzero(self.heads.any((1, 2))).tolist()

    @property
    def sites(self) -> list[SiteKey]:
        """Those whose replacements it reads."""
        return [(KEYS_VALUES, layer) for layer in self.layers if self.values]

    def asking(self, layer: int) -> Mask:
        """[B, T]: the queries that it changes there."""
        return self.queries @ self.heads[layer].any(0)

    def pairs(self, layer: int, count: int, length: int) -> Tensor:
        """[B, heads, count, length], for the last `count` queries of the first `length` tokens."""
        asking = self.queries[:, None, length - count : length] & self.heads[layer][:, None]
        return torch.from_numpy(asking @ self.keys[:, None, :length].swapaxes(2, 3))

    def replacements(self, layer: int) -> Tensor:
        """[B, T, the width of all keys and values]."""
        assert self.values is not None
        return self.values.at((KEYS_VALUES, layer))

    def relaid(self, tokens: Index) -> "Links":
        """For a pass whose [B, T] holds these of its tokens."""
        places = np.divmod(tokens, self.keys.shape[1])
        values = self.values and SiteVectors(self.values.tables, self.values.rows[places])
        return Links(self.heads, self.queries[places], self.keys[places], values)

    def of(self, sequences: Index) -> "Links":
        length = self.keys.shape[1]
        return self.relaid(length * sequences[:, None] + np.arange(length))

    def followed_by(self, later: "Links | None") -> "Links":
        """With those of the same sequences' next tokens."""
        assert later is not None
        keys = np.hstack([self.keys, later.keys])
        tables = {
            site: torch.cat([each.replacements(site[1]) for each in (self, later)], 1).flatten(0, 1)
            for site in self.sites
        }
        rows = np.arange(keys[..., 0].size).reshape(keys.shape[:2])
        values = self.values and SiteVectors(tables, rows)
        queries = np.hstack([self.queries, later.queries])
        return replace(self, queries=queries, keys=keys, values=values)


class PlacedEdges(NamedTuple):
    """At these tokens, these edges are ablated if they are kept elsewhere, and kept if not."""

    tokens: Mask  # [B, T]
    edges: Mask  # [source, target]; no edge is in two of these


@dataclass(frozen=True)
class Edit:
    """Which sites take `values` in place of their own."""

    values: SiteVectors
    heads: Mask  # [layers, B, T, heads]
    mlps: Mask  # [layers, B, T]
    unchanged: Mask  # [B, T]: the start of each sequence, where `values` are the intact ones
    named: Sequence[Mask] = ()  # each [B, T]: the named positions that the edit tells apart
    rewrites: Mapping[SiteKey, Rewrite] = field(default_factory=dict)
    edges: Mask | None = None  # [source, target], as in circuits.graph; with no node edited
    links: Links | None = None
    frozen_norms: bool = False
    edge_strength: float = 1.0  # how much of the way to `values` those edges move
    placed_edges: Sequence[PlacedEdges] = ()
    leaves: frozenset[int] = frozenset()  # the targets that read the stream of the intact run
    intact: SiteVectors | None = None  # that run's values, if there are leaves


@dataclass(frozen=True, eq=False)
class Readout:
    """What to compute from the last layer."""

    tokens: Index  # ascending indices into the flattened [B, T]
    picks: tuple[Index, Index] | None  # (index into `tokens`, vocabulary id); None for all pairs
    normalised: bool = True  # log-probabilities, or else logits
    heads: bool = False


@dataclass(frozen=True)
class Output:
    values: Tensor  # float32, [picks] or [tokens, vocabulary]
    heads: Tensor | None = None  # [tokens, layers, heads * head width]
    final_scale: Tensor | None = None  # [tokens, 1], what the final norm divides by


class Run(Protocol):
    """One batch, ready for any number of edits."""

    def read(self, edit: Edit | None, readout: Readout) -> Output: ...


@dataclass(frozen=True)
class Opening:
    """Prompts that a model goes on from."""

    run: Run
    sequences: Index  # of the run's batch; one may come several times
    edit: Edit | None = None


class Reading(Protocol):
    """Sequences with a key-value cache. A call takes their next tokens: [B, T], no padding."""

    def first_logits(self) -> Tensor:
        """[B, vocabulary], at the prompts' last tokens."""

    def read(
        self, tokens: Tensor, edits: Sequence[Edit] = (), scales: SiteTensors | None = None
    ) -> Tensor:
        """The logits. Each edit is of the next few sequences, and norms divide by any `scales`."""

    def watch(self, tokens: Tensor, sites: Sequence[SiteKey]) -> SiteTensors:
        """The intact values there, in place of `read`. Every call must name the same sites."""

    def keep(self, sequences: Index) -> None:
        """Drops all others."""


class Intact(Protocol):
    """The unedited run of some sequences, from which the runs of their batches start."""

    def start(self, tokens: Tensor, valid: Mask, recorded: SiteVectors) -> Run: ...


@dataclass(frozen=True)
class PostNorm:
    """An RMS norm on all that a layer's attention adds."""

    gain: Tensor
    epsilon: float
    projection_bias: Tensor | None


@dataclass(frozen=True)
class DirectPath:
    """The weights between a head's value and the logits."""

    attention_out: list[Tensor]  # by layer, [width, heads * head width]
    final_gain: Tensor
    centred: bool
    unembedding: Tensor  # [vocabulary, width]
    post_norms: Sequence[PostNorm] = ()  # by layer, in a family that has them
    logit_cap: float | None = None  # it comes after the path

    def post_norm_factor(self, layer: int, heads: Tensor) -> Tensor | float:
        """What a layer's post-norm multiplies each head's output by, at these values of them."""
        if not self.post_norms:
            return 1.0
        norm = self.post_norms[layer]
        added = heads.float() @ self.attention_out[layer].float().T
        added = added if norm.projection_bias is None else added + norm.projection_bias
        return norm.gain / (added.square().mean(-1, keepdim=True) + norm.epsilon).sqrt()


class Backend(Protocol):
    shape: Shape
    device: str
    takes_lanes: bool  # whether two threads may use it at once, and gain by it
    shares_tokens: bool  # whether it computes once a start that sequences share

    @property
    def scales(self) -> list[SiteKey]:
        """The sites of what its norms divide by."""

    def record(
        self, tokens: Tensor, valid: Mask, sites: Sequence[SiteKey] = (), sink: Sink | None = None
    ) -> SiteVectors:
        """The intact values at `node_sites`, at `sites`, and wherever else `resume` needs them.

        With a `sink`, each site is handed to it as soon as may be, and none is kept.
        """

    def resume(self, tables: SiteTensors, sequences: Sequence[Index]) -> Intact:
        """`sequences` gives the row of `tables` that holds each token's recorded values."""

    def begin(self, openings: Sequence[Opening], room: int) -> Reading:
        """With room for so many more tokens. All runs are of one recording.

        All openings are edited or none is, and one that edits edges or links is alone.
        """

    def patterns(self, tokens: Tensor, valid: Mask) -> Tensor:
        """Attention, [layers, B, heads, T, T]."""

    def mlp_out(self, layer: int) -> Tensor:
        """The weight of an MLP's output projection, [width, neurons]."""

    def direct_path(self) -> DirectPath | None:
        """None where module outputs do not sum to the residual stream that the logits read."""


class LazySiteTensors(Mapping[SiteKey, Tensor]):
    def __init__(self, sites: Iterable[SiteKey], make: Callable[[SiteKey], Tensor]) -> None:
        self._locks = {site: threading.Lock() for site in sites}  # two lanes may ask at once
        self._make = make
        self._made: dict[SiteKey, Tensor] = {}

    def __getitem__(self, site: SiteKey) -> Tensor:
        with self._locks[site]:
            if site not in self._made:
                self._made[site] = self._make(site)
        return self._made[site]

    def __contains__(self, site: object) -> bool:
        return site in self._locks

    def __iter__(self) -> Iterator[SiteKey]:
        return iter(self._locks)

    def __len__(self) -> int:
        return len(self._locks)
