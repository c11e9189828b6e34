"""The replacement values of a dictionary's features and of its error.

They are those of intact runs: the mean of a feature, never the feature of a mean.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine.backend import Activations, Site
from circuitaudit.engine.coders import Coder, Dictionary
from circuitaudit.engine.means import Derived
from circuitaudit.methods import family

CHUNK = 256  # tokens whose features are held dense at a time
FEATURES = "features"
WRITTEN = "written"  # the sum of the features' rows
ERROR = "error"


def table_of(what: str, dictionary: Dictionary) -> Site:
    return f"{what} of {dictionary.basis.name}", 0


def averaged_codes(coders: Iterable[Coder]) -> dict[Site, Derived]:
    """What `compute_means` must average for these, beside the sites' own vectors."""
    derived: dict[Site, Derived] = {}
    for coder in coders:
        if isinstance(coder, Dictionary):
            encoded = _OncePerChunk(coder)
            for what in (FEATURES, WRITTEN, ERROR):
                derived[table_of(what, coder)] = partial(encoded.get, what)
    return derived


class _OncePerChunk:
    def __init__(self, dictionary: Dictionary) -> None:
        self._dictionary = dictionary
        self._waiting: dict[str, Tensor] = {}

    def get(self, what: str, take: Callable[[Site], Tensor]) -> Tensor:
        if what not in self._waiting:
            self._waiting = _encoded(self._dictionary, take)
        return self._waiting.pop(what)


def _encoded(dictionary: Dictionary, take: Callable[[Site], Tensor]) -> dict[str, Tensor]:
    read = take(dictionary.input_site).float()
    features = dictionary.encode(read)
    written = dictionary.written(features)
    error = dictionary.error(take(dictionary.basis.site).float(), read, written)
    return {FEATURES: features, WRITTEN: written, ERROR: error}


class Codes:
    """For one batch under one method. Recorded vectors are encoded when first needed."""

    def __init__(self, vectors: Activations, method: str) -> None:
        self.vectors = vectors
        self._is_zero = method == "zero"
        self._is_mean = family(method) == "mean"
        self._encoded: dict[str, Activations] = {}

    def features(self, dictionary: Dictionary, units: Tensor | None, tokens: Tensor) -> Tensor:
        """[tokens, units], or of all features."""
        if self._is_zero:
            size = dictionary.basis.size if units is None else len(units)
            return dictionary.decoder.new_zeros(len(tokens), size)
        if not self._is_mean and (dictionary.is_pointwise or units is None):
            read = self.vectors.take(dictionary.input_site, tokens)
            return dictionary.encode(read.float(), units)
        site = table_of(FEATURES, dictionary)
        stored = self._stored(dictionary)
        if units is None:
            return stored.take(site, tokens)
        columns = stored.tables[site].index_select(1, units).to_dense()
        return Activations({site: columns}, stored.rows).take(site, tokens)

    def vector(self, what: str, dictionary: Dictionary, tokens: Tensor) -> Tensor:
        """`what` is WRITTEN or ERROR."""
        if self._is_zero:
            return dictionary.decoder.new_zeros(len(tokens), dictionary.decoder.shape[1])
        return self._stored(dictionary).take(table_of(what, dictionary), tokens)

    def _stored(self, dictionary: Dictionary) -> Activations:
        if self._is_mean:
            return self.vectors
        if dictionary.basis.name not in self._encoded:
            self._encoded[dictionary.basis.name] = self._encode(dictionary)
        return self._encoded[dictionary.basis.name]

    @torch.no_grad()
    def _encode(self, dictionary: Dictionary) -> Activations:
        _, first, rows = np.unique(self.vectors.rows, return_index=True, return_inverse=True)
        chunks = []
        for tokens in torch.from_numpy(first).to(dictionary.decoder.device).split(CHUNK):
            encoded = _encoded(dictionary, partial(self.vectors.take, tokens=tokens))
            features = encoded.pop(FEATURES)
            if not dictionary.is_pointwise:  # it has k features a token, found only among all
                encoded[FEATURES] = features.to_sparse()
            chunks.append(encoded)
        tables = {
            table_of(what, dictionary): torch.cat([chunk[what] for chunk in chunks])
            for what in chunks[0]
        }
        return Activations(tables, rows.reshape(self.vectors.rows.shape))
