# Write a circuit that the study gives.
use rule _local_job as circuit with:
    output:
        **audit.writes("circuit", ["circuit"]),
    log:
        audit.log("circuit"),
