"""What the TransformerLens and nnsight backends share: a library's model with named sites."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from circuitaudit.engine.backend import Activations, DirectPath, Edit, Mask, Site, Tap
from circuitaudit.engine.taps import HookedRun, record
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import Shape


def load_pretrained(folder: Path, device: str, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise AuditError(f"transformers cannot load {folder}: {error}") from None
    if missing := loading["missing_keys"]:
        raise AuditError(f"the weights in {folder} lack {min(missing)}, which would be random.")
    return model.to(device).eval().requires_grad_(False)


def unembed_in_float32(model: Any) -> None:
    """GPT-2's logits lie near 100, where bfloat16 has steps of 0.5."""
    head = model.get_output_embeddings()
    if head.weight.dtype != torch.float32:
        head.weight = torch.nn.Parameter(head.weight.float(), requires_grad=False)  # unties it
        head.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))


class HookedBackend(ABC):
    shape: Shape
    device: str
    norms: int
    takes_lanes = False  # hooks belong to the one model

    @abstractmethod
    def _forward(self, tokens: Tensor, taps: dict[Site, Tap], last: int) -> Tensor:
        """Logits of the `last` positions. A tap's result takes the place of its site's value."""

    @abstractmethod
    def _direct_path(self) -> DirectPath: ...

    @abstractmethod
    def edge_taps(self, edit: Edit, scales: list[Tensor] | None) -> dict[Site, Tap]: ...

    def forward(
        self, tokens: Tensor, taps: dict[Site, Tap], keep: list[Site], last: int = 1
    ) -> tuple[Tensor, dict[Site, Tensor]]:
        """The logits, and the values of the sites to `keep`, after their taps."""
        seen: dict[Site, Tensor | None] = {}

        def watched(site: Site, value: Tensor) -> Tensor:
            value = taps[site](value) if site in taps else value
            seen[site] = value if site in keep else None
            return value

        sites = {*taps, *keep}
        with torch.no_grad():
            hooks: dict[Site, Tap] = {site: partial(watched, site) for site in sites}
            logits = self._forward(tokens.to(self.device), hooks, last)
        if silent := sites - set(seen):
            raise AuditError(
                f"the hook on {' '.join(map(str, min(silent)))} never fired, so this backend "
                f"cannot audit a model of type {self.shape.model_type}. Try another backend."
            )
        return logits, {site: value for site, value in seen.items() if value is not None}

    def by_layer(self, kind: str) -> list[Site]:
        return [(kind, layer) for layer in range(self.shape.layers)]

    def record(self, tokens: Tensor, valid: Mask, sites: Sequence[Site] = ()) -> Activations:
        return record(self, tokens, valid, sites)

    def start(self, tokens: Tensor, valid: Mask, recorded: Activations) -> HookedRun:
        return HookedRun(self, tokens)

    def patterns(self, tokens: Tensor, valid: Mask) -> Tensor:
        _, seen = self.forward(tokens, {}, self.by_layer("pattern"))
        return torch.stack([seen[site] for site in self.by_layer("pattern")]).float()

    def direct_path(self) -> DirectPath | None:
        return self._checked_path

    @cached_property
    def _checked_path(self) -> DirectPath | None:
        """Tries the sum on a probe. Differences between its tokens are free of the biases."""
        path, tokens = self._direct_path(), torch.arange(1, 5)[None]
        recorded = self.record(tokens, np.ones((1, 4), dtype=bool))
        logits, seen = self.forward(tokens, {}, [("final_stream", 0), ("final_normed", 0)], last=4)
        total = recorded.at(("embeddings", 0)).float()
        for layer, weight in enumerate(path.attention_out):
            total = total + recorded.at(("mlp", layer)).float()
            total = total + recorded.at(("heads", layer)).float() @ weight.float().T
        unembedded = seen["final_normed", 0].float() @ path.unembedding.float().T
        tolerance = 1e-3 if recorded.at(("heads", 0)).dtype == torch.float32 else 0.1
        for ours, theirs in ((total, seen["final_stream", 0]), (unembedded, logits)):
            ours, theirs = ours.diff(dim=1), theirs.float().diff(dim=1)
            if ours.shape != theirs.shape or (ours - theirs).norm() > tolerance * theirs.norm():
                return None
        return path
