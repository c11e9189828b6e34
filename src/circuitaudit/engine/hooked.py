"""What the TransformerLens and nnsight backends share: a library's model with named sites."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from circuitaudit.engine.backend import (
    Activations,
    DirectPath,
    Edit,
    Index,
    Mask,
    Site,
    Tables,
    Tap,
)
from circuitaudit.engine.sum_check import TOLERANCES, probe_tokens
from circuitaudit.engine.taps import HookedIntact, record
from circuitaudit.engine.transformer import soft_cap
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import Shape


class HookedBackend(ABC):
    shape: Shape
    device: str
    dtype: torch.dtype
    norms: int  # how many `scale` sites it has; the final norm's is the last
    takes_lanes = False  # hooks belong to the one model
    shares_tokens = False

    @abstractmethod
    def _forward(self, tokens: Tensor, taps: dict[Site, Tap], last: int) -> Tensor:
        """Logits of the `last` positions. A tap's result takes the place of its site's value."""

    @abstractmethod
    def _direct_path(self) -> DirectPath | None: ...

    @abstractmethod
    def edge_taps(self, edit: Edit, scales: list[Tensor] | None) -> dict[Site, Tap]: ...

    def refusal(self, reason: str) -> AuditError:
        return AuditError(f"a model of type {self.shape.model_type} cannot be audited: {reason}.")

    def forward(
        self, tokens: Tensor, taps: dict[Site, Tap], keep: list[Site], last: int = 1
    ) -> tuple[Tensor, dict[Site, Tensor]]:
        """The logits, and the values of the sites to `keep`, after their taps."""
        seen: dict[Site, Tensor | None] = {}

        def watched(site: Site, value: Tensor) -> Tensor:
            self._check_width(site, value.shape[-1])
            value = taps[site](value) if site in taps else value
            seen[site] = value if site in keep else None
            return value

        sites = {*taps, *keep}
        hooks: dict[Site, Tap] = {site: partial(watched, site) for site in sites}
        for kind, layer in sites:
            if kind == "middle" and not self.shape.parallel:
                _route_middle(hooks, layer)
        with torch.no_grad():
            logits = self._forward(tokens.to(self.device), hooks, last)
        if silent := sites - set(seen):
            kind, number = min(silent)
            raise self.refusal(
                f"the hook on {kind} {number} never fired, so it has no such site, or the library "
                "does not expose it"
            )
        return logits, {site: value for site, value in seen.items() if value is not None}

    def _check_width(self, site: Site, width: int) -> None:
        kind, layer = site
        widths = {
            "heads": self.shape.heads * self.shape.head_width,
            "neurons": self.shape.mlp_width,
        }
        if width != widths.get(kind, width):
            raise self.refusal(
                f"the {kind} of layer {layer} are {width} wide, and its config says {widths[kind]}"
            )

    def by_layer(self, kind: str) -> list[Site]:
        return [(kind, layer) for layer in range(self.shape.layers)]

    def record(self, tokens: Tensor, valid: Mask, sites: Sequence[Site] = ()) -> Activations:
        return record(self, tokens, valid, sites)

    def resume(self, tables: Tables, sequences: Sequence[Index]) -> HookedIntact:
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


def _route_middle(hooks: dict[Site, Tap], layer: int) -> None:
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
