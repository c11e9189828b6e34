# Tokenise one split of a task, or a corpus.
use rule _local_job as prompts with:
    output:
        **audit.writes("prompts", ["prompts"]),
    log:
        audit.log("prompts"),
