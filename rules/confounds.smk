# Knock the circuit out with frozen norms.
use rule _heavy_job as confounds with:
    input:
        unpack(
            audit.reads(
                "confounds", ["model", "prompts", "activations", "circuit", "means", "fitting"]
            )
        ),
    output:
        **audit.writes("confounds", ["scores"]),
    log:
        audit.log("confounds"),


# Knock out each node alone, and find backup heads.
use rule _heavy_job as nodes with:
    input:
        unpack(
            audit.reads(
                "nodes",
                ["model", "prompts", "activations", "circuit", "means", "fitting", "spread"],
            )
        ),
    output:
        **audit.writes("nodes", ["scores"]),
    log:
        audit.log("nodes"),
