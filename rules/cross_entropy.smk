# Per-token cross-entropy under one method.
use rule _heavy_job as cross_entropy with:
    input:
        unpack(
            audit.reads(
                "cross_entropy", ["model", "prompts", "activations", "circuit", "means", "fitting"]
            )
        ),
    output:
        **audit.writes("cross_entropy", ["tokens"]),
    log:
        audit.log("cross_entropy"),


# Pool the deltas, and band and flag them.
use rule _local_job as ce_estimates with:
    input:
        unpack(audit.reads("ce_estimates", ["task", "corpora", "verify"])),
    output:
        **audit.writes("ce_estimates", ["estimates", "ce_tokens", "corpus_tokens", "cross_entropy"]),
    log:
        audit.log("ce_estimates"),
