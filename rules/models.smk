# Download a hub model's weights, on the submitting host.
use rule _local_job as fetch with:
    output:
        **audit.writes("fetch", ["receipt"]),
    log:
        audit.log("fetch"),


# Train one seed of the toy model, on one thread so that it repeats exactly.
use rule _heavy_job as train with:
    output:
        **audit.writes("train", ["checkpoints"]),
    log:
        audit.log("train"),
