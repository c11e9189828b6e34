"""circuit-tracer's per-layer transcoders: config.yaml, and layer_L.safetensors for each layer."""

import re
from dataclasses import replace

from circuitaudit.circuits.bases import Recipe
from circuitaudit.dictionaries import gemma_scope
from circuitaudit.dictionaries.found import CROSS_LAYER, Config, Files, Found, text, whole_number
from circuitaudit.errors import AuditError

LAYER_FILE = re.compile(r"layer_([0-9]{1,6})\.safetensors")
THRESHOLD = "activation_function.threshold"
TENSORS = {"encoder": "W_enc", "encoder_bias": "b_enc", "decoder": "W_dec", "decoder_bias": "b_dec"}


def check_per_layer(config: Config) -> None:
    kind = config.get("model_kind")
    if kind == "cross_layer_transcoder":
        raise AuditError(CROSS_LAYER)
    if kind != "transcoder_set":
        raise AuditError(f"config.yaml has `model_kind: {kind}`, where transcoder_set is read.")


def read(files: Files, layer: int) -> Found:
    config = files.config
    if not config:
        raise AuditError("circuit-tracer's config.yaml is missing. Put it beside the weights.")
    check_per_layer(config)
    start = text(config, "feature_input_hook")
    end = text(config, "feature_output_hook")
    if not (start and end):
        raise AuditError("config.yaml lacks `feature_input_hook` or `feature_output_hook`.")
    # A set may list Gemma Scope's own files.
    is_borrowed = "threshold" in files.shapes
    return Found(
        "circuit-tracer",
        gemma_scope.read(files).recipe if is_borrowed else _recipe(files),
        site=f"blocks.{layer}.{end}",
        reads=start,
        centred=False,
        model=text(config, "model_name"),
        unused=(THRESHOLD, "k"),
    )


def _recipe(files: Files) -> Recipe:
    recipe = Recipe(TENSORS | ({"skip": "W_skip"} if "W_skip" in files.shapes else {}))
    activation = text(files.config, "activation")
    if activation == "topk":
        k = whole_number(files.config, "k")
        return replace(recipe, activation="top_k", k=k, rectified=False)
    if "k" in files.shapes:
        raise AuditError("it is a top-k transcoder. Give config.yaml `activation: topk` and `k`.")
    if activation != "relu" and THRESHOLD in files.shapes:
        tensors = recipe.tensors | {"threshold": THRESHOLD}
        return replace(recipe, tensors=tensors, activation="threshold", rectified=False)
    return recipe
