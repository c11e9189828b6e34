"""The settings of a PEFT adapter, which is audited merged into its base model."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from circuitaudit.errors import AuditError
from circuitaudit.models.folder import ADAPTER_CONFIG, read_json

MERGE_IT = "Merge it with PEFT's `merge_and_unload`, save the result, and name that folder."
# Options under which an adapter is more than a low-rank change to its base model's matrices.
OTHER_VARIANTS = (
    "alora_invocation_tokens", "arrow_config", "ensure_weight_tying", "kasa_config",
    "layer_replication", "lora_bias", "target_parameters", "trainable_token_indices",
    "use_bdlora", "use_qalora",
)  # fmt: skip
# The others, such as PiSSA and LoftQ, rewrite the base model's weights as well.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    base: str | None
    base_revision: str | None
    alpha: float
    alpha_by_pattern: dict[re.Pattern[str], float]
    is_rank_stabilised: bool

    def scale(self, module: str, rank: int) -> float:
        matching = (a for pattern, a in self.alpha_by_pattern.items() if pattern.match(module))
        return next(matching, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def read_adapter(folder: Path) -> Adapter:
    config = read_json(folder / ADAPTER_CONFIG)
    if (kind := config.get("peft_type")) != "LORA":
        raise AuditError(
            f"{folder} is an adapter of type {kind}, and only LORA is read. {MERGE_IT}"
        )
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise AuditError(f"{folder} is an adapter for {config['task_type']}, not for CAUSAL_LM.")
    unread = [key for key in OTHER_VARIANTS if config.get(key)]
    if config.get("init_lora_weights", True) not in PLAIN_STARTS:
        unread.append(f"init_lora_weights: {config['init_lora_weights']}")
    if unread:
        raise AuditError(
            f"the adapter in {folder} uses `{unread[0]}`, which is not read. {MERGE_IT}"
        )
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        return Adapter(
            base=str(config.get("base_model_name_or_path") or "") or None,
            base_revision=str(config.get("revision") or "") or None,
            alpha=float(config["lora_alpha"]),
            alpha_by_pattern={re.compile(rf"(.*\.)?({key})$"): float(a) for key, a in patterns},
            is_rank_stabilised=bool(config.get("use_rslora")),
        )
    except (AttributeError, KeyError, TypeError, ValueError, re.error):
        raise AuditError(
            f"{folder / ADAPTER_CONFIG} has no valid `lora_alpha` and `alpha_pattern`. Save the "
            "adapter again."
        ) from None
