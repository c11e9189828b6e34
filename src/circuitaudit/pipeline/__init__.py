"""From a study to its jobs, and all that knows Snakemake."""
