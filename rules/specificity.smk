# Knock the circuit out on a control, or on its task at all positions.
use rule _heavy_job as specificity with:
    input:
        unpack(
            audit.reads(
                "specificity", ["model", "prompts", "activations", "circuit", "means", "fitting"]
            )
        ),
    output:
        **audit.writes("specificity", ["scores"]),
    log:
        audit.log("specificity"),


# Knock the circuit out on a task that gives no verdict.
use rule _heavy_job as contrast with:
    input:
        unpack(
            audit.reads(
                "contrast", ["model", "prompts", "activations", "circuit", "means", "fitting"]
            )
        ),
    output:
        **audit.writes("contrast", ["scores"]),
    log:
        audit.log("contrast"),
