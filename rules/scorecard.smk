# A claim's estimates and intervals.
use rule _local_job as estimates with:
    input:
        unpack(
            audit.reads(
                "estimates",
                [
                    "circuit",
                    "task",
                    "controls",
                    "contrasts",
                    "counterfactuals",
                    "evidence",
                    "spread",
                    "fit",
                ],
            )
        ),
    output:
        **audit.writes("estimates", ["estimates", "prompt_scores", "random_draws", "parts"]),
    log:
        audit.log("estimates"),


# A claim's verdicts, summary and cautions.
use rule _local_job as scorecard with:
    input:
        unpack(audit.reads("scorecard", ["estimates", "contexts", "circuit", "prompts", "verify"])),
    output:
        **audit.writes(
            "scorecard",
            ["scorecard", "method_verdicts", "contexts", "controls", "circuit_by_task", "claims"],
        ),
    log:
        audit.log("scorecard"),


# Join the claims' tables into the top-level ones.
use rule _local_job as publish with:
    input:
        unpack(audit.reads("publish", ["claims"])),
    output:
        **audit.writes("publish"),
    log:
        audit.log("publish"),
