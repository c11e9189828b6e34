# Repeat a sample of the incremental backend's runs through nnsight.
use rule _heavy_job as verify with:
    input:
        unpack(
            audit.reads(
                "verify",
                ["model", "prompts", "circuit", "means", "fitting", "spread", "scores", "tokens"],
            )
        ),
    output:
        **audit.writes("verify", ["differences"]),
    log:
        audit.log("verify"),
