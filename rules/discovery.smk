# Score every candidate part on the discovery rows.
use rule _heavy_job as part_scores with:
    input:
        unpack(
            audit.reads(
                "part_scores", ["model", "prompts", "activations", "circuit", "means", "fitting"]
            )
        ),
    output:
        **audit.writes("part_scores", ["scores"]),
    log:
        audit.log("part_scores"),


# Keep the parts that score highest.
use rule _local_job as propose with:
    input:
        unpack(audit.reads("propose", ["scores", "nothing"])),
    output:
        **audit.writes("propose", ["circuit", "detailed"]),
    log:
        audit.log("propose"),


# Keep the fewest top parts that reach a faithfulness on the discovery rows.
use rule _heavy_job as search with:
    input:
        unpack(audit.reads("search", ["model", "prompts", "shards", "scores"])),
    output:
        **audit.writes("search", ["circuit", "detailed"]),
    log:
        audit.log("search"),


# Grow a circuit until it suffices on the discovery rows, and drop what does nothing.
use rule _heavy_job as repair with:
    input:
        unpack(audit.reads("repair", ["model", "prompts", "shards"])),
    output:
        **audit.writes("repair", ["circuit"]),
    log:
        audit.log("repair"),


# Keep the best parts outside the circuit.
use rule _local_job as rival with:
    input:
        unpack(audit.reads("rival", ["scores", "claimed"])),
    output:
        **audit.writes("rival", ["circuit"]),
    log:
        audit.log("rival"),


# Score a repaired or a rival circuit on the test rows.
use rule _heavy_job as alternative with:
    input:
        unpack(
            audit.reads(
                "alternative",
                ["model", "prompts", "activations", "circuit", "means", "fitting", "claimed"],
            )
        ),
    output:
        **audit.writes("alternative", ["scores"]),
    log:
        audit.log("alternative"),


# Fit the constants of optimal ablation on the discovery rows.
use rule _heavy_job as fit with:
    input:
        unpack(audit.reads("fit", ["model", "prompts", "start", "circuit"])),
    output:
        **audit.writes("fit", ["constants", "losses"]),
    log:
        audit.log("fit"),


# Gather a claim's scores of parts, the circuits found for it, and their estimates.
use rule _local_job as discovered with:
    input:
        unpack(
            audit.reads(
                "discovered",
                ["circuit", "scores", "alternatives", "resampled_prompts", "fit_losses"],
            )
        ),
    output:
        **audit.writes("discovered", ["estimates", "part_scores", "found_circuits", "fit_losses"]),
    log:
        audit.log("discovered"),
