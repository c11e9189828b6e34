from snakemake.utils import min_version

from circuitaudit.pipeline.workflow import Audit

min_version("9.27")

# Reads and checks the study, and plans every job. docs/architecture.md has the rule graph.
audit = Audit(workflow, config)


wildcard_constraints:
    key="[0-9a-f-]+",
    method="[a-z_]+",


rule all:
    default_target: True
    input:
        audit.targets,


include: "rules/common.smk"
include: "rules/models.smk"
include: "rules/prompts.smk"
include: "rules/circuits.smk"
include: "rules/activations.smk"
include: "rules/ablate.smk"
include: "rules/parts.smk"
include: "rules/cross_entropy.smk"
include: "rules/confounds.smk"
include: "rules/specificity.smk"
include: "rules/replication.smk"
include: "rules/evidence.smk"
include: "rules/discovery.smk"
include: "rules/verify.smk"
include: "rules/scorecard.smk"
include: "rules/report.smk"


onstart:
    audit.run.on_start()


onsuccess:
    audit.run.on_success()


onerror:
    audit.run.on_error()
