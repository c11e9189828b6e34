# The offline HTML report.
use rule _local_job as report with:
    input:
        unpack(audit.reads("report", ["tables"])),
    output:
        **audit.writes("report", ["report"]),
    log:
        audit.log("report"),


# Figures and LaTeX for a paper.
use rule _local_job as paper with:
    input:
        unpack(audit.reads("paper", ["tables"])),
    output:
        **audit.writes("paper", ["paper"]),
    log:
        audit.log("paper"),
