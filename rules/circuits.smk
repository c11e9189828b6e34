# Write a circuit that the study gives.
use rule _local_job as circuit with:
    output:
        **audit.writes("circuit", ["circuit"]),
    log:
        audit.log("circuit"),


# Keep the nodes with the largest effect on the discovery rows.
use rule _local_job as propose with:
    input:
        unpack(audit.reads("propose", ["baseline", "nodes"])),
    output:
        **audit.writes("propose", ["circuit"]),
    log:
        audit.log("propose"),
