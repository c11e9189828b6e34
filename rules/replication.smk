# Match the circuit's heads in another seed.
use rule _heavy_job as match with:
    input:
        unpack(audit.reads("match", ["model", "original", "prompts", "circuit"])),
    output:
        **audit.writes("match", ["circuit"]),
    log:
        audit.log("match"),


# Compare the seeds' token embeddings.
use rule _heavy_job as embeddings with:
    input:
        unpack(audit.reads("embeddings", ["model", "seeds", "prompts"])),
    output:
        **audit.writes("embeddings", ["cosines"]),
    log:
        audit.log("embeddings"),


# Estimate each template, seed and checkpoint.
use rule _local_job as replication with:
    input:
        unpack(audit.reads("replication", ["task", "replicas", "cosines"])),
    output:
        **audit.writes("replication", ["contexts", "estimates", "matches"]),
    log:
        audit.log("replication"),
