# Measure what random neurons, features and directions are matched on.
use rule _heavy_job as spread with:
    input:
        unpack(audit.reads("spread", ["model", "prompts", "activations", "circuit", "means"])),
    output:
        **audit.writes("spread", ["spread"]),
    log:
        audit.log("spread"),


# Check that each dictionary describes its site on the task's prompts.
use rule _heavy_job as dictionary_fit with:
    input:
        unpack(audit.reads("dictionary_fit", ["model", "prompts", "circuit"])),
    output:
        **audit.writes("dictionary_fit", ["fit"]),
    log:
        audit.log("dictionary_fit"),
