# Cache one shard's node values, and score the intact model.
use rule _heavy_job as activations with:
    input:
        unpack(audit.reads("activations", ["model", "prompts"])),
    output:
        **audit.writes("activations", ["activations", "scores"]),
    log:
        audit.log("activations"),


# Reduce the shards to one method's means.
use rule _heavy_job as means with:
    input:
        unpack(audit.reads("means", ["prompts", "activations"])),
    output:
        **audit.writes("means", ["means"]),
    log:
        audit.log("means"),
