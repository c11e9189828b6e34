"""The TransformerLens backend, on raw weights: nothing is folded or centred."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from circuitaudit.engine.backend import DirectPath, Edit, Site, Tap
from circuitaudit.engine.hooked import HookedBackend, load_pretrained, unembed_in_float32
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import Shape

HOOKS = {
    "embeddings": "blocks.0.hook_in",
    "heads": "blocks.{}.attn.hook_z",
    "pattern": "blocks.{}.attn.hook_pattern",
    "mlp": "blocks.{}.mlp.hook_out",
    "final_stream": "ln_final.hook_in",
    "final_normed": "ln_final.hook_out",
}


class LensBackend(HookedBackend):
    def __init__(self, folder: Path, shape: Shape, device: str, dtype: torch.dtype) -> None:
        self.shape, self.device = shape, device
        model = load_pretrained(folder, device, dtype)
        probe = torch.arange(1, 9, device=device)[None, : shape.context]
        expected = model(probe).logits.float().log_softmax(-1)
        try:
            self.bridge = TransformerBridge.boot_transformers(
                str(folder), hf_model=model, dtype=dtype, device=device
            )
        except ValueError as error:
            raise AuditError(f"TransformerLens cannot load {folder}: {error}") from None
        unembed_in_float32(model)
        self._names = set(self.bridge.hook_dict)
        names: list[str] = []
        hook = (lambda name: name.endswith(".hook_scale"), lambda _, hook: names.append(hook.name))
        found = self.bridge.run_with_hooks(probe, fwd_hooks=[hook]).float().log_softmax(-1)
        self._scale_hooks, self.norms = names, len(names)
        # The bridge has attention code of its own, which may miss an option of the model.
        if dtype == torch.float32 and not torch.allclose(found, expected, atol=0.02):
            raise AuditError(
                f"TransformerLens does not reproduce the logits of {folder}. Set "
                "`engine: {backend: nnsight}`."
            )

    def _forward(self, tokens: Tensor, taps: dict[Site, Tap], last: int) -> Tensor:
        def hooked(site: Site) -> tuple[str, Any]:
            kind, number = site
            name = self._scale_hooks[number] if kind == "scale" else HOOKS[kind].format(number)

            def apply(value: Tensor, hook: Any) -> Tensor:
                return taps[site](value.flatten(2) if kind == "heads" else value).view_as(value)

            return name, apply

        # One that the model lacks is left out, and so reported as never firing.
        hooks = [(name, apply) for name, apply in map(hooked, taps) if name in self._names]
        return self.bridge.run_with_hooks(tokens, fwd_hooks=hooks, logits_to_keep=last)

    def _direct_path(self) -> DirectPath:
        norm = self.bridge.ln_final
        return DirectPath(
            [block.attn.W_O.flatten(0, 1).T for block in self.bridge.blocks],
            norm.weight + 1 if norm.uses_weight_offset else norm.weight,
            centred=not norm.uses_rms_norm,
            unembedding=self.bridge.W_U.T,
        )

    def edge_taps(self, edit: Edit, scales: list[Tensor] | None) -> dict[Site, Tap]:
        raise AuditError("the transformer_lens backend cannot ablate edges.")
