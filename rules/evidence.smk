# The runs of one test beyond the five criteria.
use rule _heavy_job as evidence with:
    input:
        unpack(
            audit.reads(
                "evidence",
                ["model", "prompts", "activations", "circuit", "means", "fitting", "spread"],
            )
        ),
    output:
        **audit.writes("evidence", ["scores"]),
    log:
        audit.log("evidence"),
