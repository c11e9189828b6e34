"""The shifts that steering adds: how each part's value differs between prompt and counterfactual.

A shift is first in the part's own coordinates, and then a vector at its site.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from circuitaudit.circuits.bases import Site
from circuitaudit.circuits.parts import Node
from circuitaudit.engine.backend import EMBEDDINGS, Index, SiteTensors
from circuitaudit.engine.cache import Recording
from circuitaudit.engine.edits.bases import Dictionary, LoadedBasis, Subspace
from circuitaudit.engine.intervention import Addition
from circuitaudit.models.config import Shape
from circuitaudit.tasks.prompts import alignment

CHUNK = 1024  # tokens whose values are held at a time
PROBE_SHARE = 0.25
MODULE_SITES = {"head": "heads", "mlp": "mlp", "neuron": "neurons"}
MODULE_SITES |= {"mixer": "heads", "expert": "experts"}
PartShifts = dict[Node, Tensor]


class Steerable:
    """The parts of a model, as values to read and to add to.

    `at` is the site of a direction that is everywhere, unless it knows where it was found.
    """

    def __init__(self, shape: Shape, coders: Mapping[str, LoadedBasis], at: Site | None) -> None:
        self._shape, self._coders, self._at = shape, coders, at

    def mean_differences(
        self, nodes: Iterable[Node], recordings: Iterable[Recording]
    ) -> PartShifts:
        """Each row gives its longest difference among the part's positions."""
        groups = defaultdict[tuple[str, int, str, tuple[str, ...]], list[Node]](list)
        for node in dict.fromkeys(nodes):
            groups[node.kind, node.layer, node.basis, node.positions].append(node)
        totals = {key: self._nothing(group) for key, group in groups.items()}
        counts = dict.fromkeys(groups, 0)
        for recording in recordings:
            chunks = {positions: list(_pairs(recording, positions)) for *_, positions in groups}
            for key, group in groups.items():
                values = partial(self._values, group, recording.tables)
                for own, other in chunks[group[0].positions]:
                    totals[key] += _longest(values(own) - values(other)).double().sum(0).cpu()
                    counts[key] += len(own)
                del values
            del recording  # the next shard may have to be computed
        return {
            node: (total / max(1, counts[key])).float()
            for key, group in groups.items()
            for node, total in zip(group, totals[key], strict=True)
        }

    def stored(self, nodes: Iterable[Node]) -> PartShifts:
        """Of single directions: each one's vector as it is in its file."""
        shifts = {}
        for node in nodes:
            subspace = self._coders[node.basis]
            assert isinstance(subspace, Subspace)
            assert subspace.stored is not None
            shifts[node] = (subspace.rows @ subspace.stored[0]).cpu()
        return shifts

    def as_far(
        self, drawn: PartShifts, claimed: PartShifts, rng: np.random.Generator
    ) -> PartShifts:
        """A random circuit's shifts, each at the length of a claimed part's of the same rank.

        A part with no shift of its own goes any way.
        """

        def ranked(shifts: PartShifts) -> list[tuple[Node, float]]:
            lengths = {node: self._length(node, shift) for node, shift in shifts.items()}
            return sorted(lengths.items(), key=lambda pair: (*_counterparts(pair[0]), pair[1]))

        moved = {}
        for (node, own), (_, length) in zip(ranked(drawn), ranked(claimed), strict=True):
            shift = drawn[node]
            if not own:
                shift = _any_way(shift, rng)
                own = self._length(node, shift)
            moved[node] = shift * (length / own if own else 0.0)
        return moved

    def probe(self, nodes: Iterable[Node], tables: SiteTensors) -> list[Addition]:
        """Seeded additions for these parts, each a fixed share as long as its site's vectors."""
        rng = np.random.default_rng(0)
        shifts = {node: _any_way(zero, rng) for node, zero in self.no_shifts(nodes).items()}
        additions = []
        for addition in self.additions(shifts):
            rows = np.arange(min(CHUNK, len(tables[EMBEDDINGS])))
            usual = float(_recorded(tables, addition.site, rows).norm(dim=1).median())
            factor = PROBE_SHARE * usual / (float(np.linalg.norm(addition.vector)) or 1.0)
            additions.append(replace(addition, vector=factor * addition.vector))
        return additions

    def no_shifts(self, nodes: Iterable[Node]) -> PartShifts:
        return {node: self._nothing([node])[0].float() for node in nodes}

    def additions(self, shifts: PartShifts) -> list[Addition]:
        """One for all the parts that share a site and their positions."""
        totals: dict[tuple[Site, tuple[str, ...], str], Tensor] = {}
        for node, shift in shifts.items():
            dictionary = node.basis if node.kind == "feature" else ""
            sites = self._coders[dictionary].basis.written if dictionary else (self._site(node),)
            vectors = self._vector(node, shift).chunk(len(sites))
            for site, vector in zip(sites, vectors, strict=True):
                key = site, node.positions, dictionary
                totals[key] = totals.get(key, 0) + vector
        return [
            Addition(site, positions, vector.numpy(), dictionary)
            for (site, positions, dictionary), vector in totals.items()
        ]

    def _site(self, node: Node) -> Site:
        if not node.basis:
            return Site(MODULE_SITES[node.kind], node.layer)
        basis = self._coders[node.basis].basis
        site = (self._at or basis.at) if basis.is_everywhere else basis.site
        assert site is not None
        return site

    def _nothing(self, group: Sequence[Node]) -> Tensor:
        """[parts, coordinates]."""
        node = group[0]
        size = {"neuron": 1, "feature": 1, "expert": self._shape.width}.get(node.kind)
        if node.kind == "head":
            size = self._shape.width_at("heads", node.layer) // self._shape.heads
        elif node.kind == "direction":
            size = self._coders[node.basis].basis.size
        return torch.zeros(len(group), size or self._site(node).width(self._shape)).double()

    def _values(self, group: Sequence[Node], tables: SiteTensors, rows: Index) -> Tensor:
        """[*rows, parts, coordinates], for parts that differ in their unit alone."""
        node, coder = group[0], self._coders.get(group[0].basis)
        vectors = _recorded(tables, self._site(node), rows)
        units = torch.tensor([each.unit or 0 for each in group], device=vectors.device)
        if isinstance(coder, Subspace):
            values = (vectors @ coder.rows.T)[:, None]
        elif isinstance(coder, Dictionary):
            read = _recorded(tables, Site(*coder.input_site), rows)
            if node.kind == "feature":
                values = coder.encode(read, units)[..., None]
            else:
                take = partial(_recorded, tables, rows=rows)
                values = coder.error_in(take, coder.written(coder.encode(read)))[:, None]
        else:
            values = vectors.unflatten(1, (-1, self._nothing(group).shape[1]))[:, units]
        return values.unflatten(0, rows.shape)

    def _vector(self, node: Node, shift: Tensor) -> Tensor:
        coder = self._coders.get(node.basis)
        if isinstance(coder, Subspace):
            return shift @ coder.rows.cpu()
        if isinstance(coder, Dictionary) and node.kind == "feature":
            return shift * coder.rows("decoder", torch.tensor([node.unit]))[0].cpu()
        vector = torch.zeros(self._site(node).width(self._shape))
        vector.view(-1, len(shift))[node.unit or 0] = shift
        return vector

    def _length(self, node: Node, shift: Tensor) -> float:
        return float(self._vector(node, shift).norm())


def _any_way(shift: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(len(shift), dtype=np.float32))


def _counterparts(node: Node) -> tuple[str, str, tuple[str, ...]]:
    """What a claimed part and the one that is drawn for it have in common."""
    return node.kind, node.basis_name.partition("~")[0], node.positions


def _recorded(tables: SiteTensors, site: Site, rows: Index) -> Tensor:
    """[tokens, width]. A place in the stream that is not recorded is a sum of those that are."""
    kind, layer = site
    terms = [site]
    if site not in tables and kind == "middle":
        terms = [Site("stream", layer), Site("attention", layer)]
    elif site not in tables:
        terms = [Site(each, layer - 1) for each in ("stream", "attention", "mlp")]
    index = torch.from_numpy(rows.ravel()).to(tables[terms[0]].device)
    return torch.stack([tables[term][index].float() for term in terms]).sum(0)


def _pairs(recording: Recording, positions: Sequence[str]) -> Iterator[tuple[Index, Index]]:
    """Where some rows' tokens are recorded, and their counterfactuals'. Each is [rows, tokens]."""
    by_count = defaultdict[int, list[tuple[Index, Index]]](list)
    sides = recording.places("prompt"), recording.places("counterfactual")
    for row, own, other in zip(recording.prompts, *sides, strict=True):
        aligned = alignment(row.tokens, row.counterfactual)
        # The first token's values are huge, and say nothing of the task.
        tokens = [at for at in row.at(positions) if at and aligned[at]]
        if tokens:
            pair = own[0][tokens], other[0][[aligned[at] for at in tokens]]
            by_count[len(tokens)].append(pair)
    for count, pairs in by_count.items():
        step = max(1, CHUNK // count)
        for start in range(0, len(pairs), step):
            owns, others = zip(*pairs[start : start + step], strict=True)
            yield np.stack(owns), np.stack(others)


def _longest(differences: Tensor) -> Tensor:
    """[rows, parts, coordinates] from [rows, tokens, parts, coordinates]."""
    chosen = differences.norm(dim=-1, keepdim=True).argmax(1, keepdim=True)
    return differences.take_along_dim(chosen, 1)[:, 0]
