"""EleutherAI's sparsify: cfg.json and sae.safetensors, in a folder named after the module."""

from pathlib import PurePath

from circuitaudit.circuits.bases import Activation, Recipe
from circuitaudit.dictionaries.found import Files, Found, whole_number
from circuitaudit.errors import AuditError

ACTIVATIONS: dict[str, Activation] = {"topk": "top_k", "groupmax": "group_max"}
TENSORS = {
    "encoder": "encoder.weight",
    "encoder_bias": "encoder.bias",
    "decoder": "W_dec",
    "decoder_bias": "b_dec",
}


def read(files: Files) -> Found:
    config = files.config
    if not config:
        raise AuditError("sparsify's cfg.json is missing. Put it beside the weights.")
    activation = str(config.get("activation", "topk"))
    if activation not in ACTIVATIONS or config.get("signed"):
        raise AuditError("only sparsify's unsigned `topk` and `groupmax` can be audited.")
    has_skip = "W_skip" in files.shapes
    recipe = Recipe(
        tensors=TENSORS | ({"skip": "W_skip"} if has_skip else {}),
        activation=ACTIVATIONS[activation],
        k=whole_number(config, "k"),
        # Before `transcode` was a key, transcoders subtracted the bias too.
        subtracts_bias=not config.get("transcode"),
    )
    module = PurePath(files.place).parent.name
    is_transcoder = config.get("transcode", has_skip)
    notes = []
    if "transcode" not in config and not has_skip and module.endswith(".mlp"):
        notes.append("Its config is too old to say whether it is a transcoder; `reads` says so.")
    return Found(
        "sparsify",
        recipe,
        site=module,
        reads="mlp.hook_in" if is_transcoder else None,
        centred=False,
        notes=notes,
    )
