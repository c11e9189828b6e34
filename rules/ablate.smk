# Knock the circuit out, and run it alone, under one method.
use rule _heavy_job as ablate with:
    input:
        unpack(
            audit.reads(
                "ablate", ["model", "prompts", "activations", "circuit", "means", "fitting"]
            )
        ),
    output:
        **audit.writes("ablate", ["scores"]),
    log:
        audit.log("ablate"),


# Write the circuit's clean values into the counterfactual run.
use rule _heavy_job as restore with:
    input:
        unpack(
            audit.reads(
                "restore", ["model", "prompts", "activations", "circuit", "means", "fitting"]
            )
        ),
    output:
        **audit.writes("restore", ["scores"]),
    log:
        audit.log("restore"),


# Knock out a range of matched random circuits.
use rule _heavy_job as random_baseline with:
    input:
        unpack(
            audit.reads(
                "random_baseline",
                ["model", "prompts", "activations", "circuit", "means", "fitting", "spread"],
            )
        ),
    output:
        **audit.writes("random_baseline", ["scores"]),
    log:
        audit.log("random_baseline"),
