# Two accounts of subject-verb agreement in DistilGPT2: fifty neurons, and one direction.
# find.py found both, on other sentences than these.

directions:
  number: {file: number.npy, site: blocks.4.hook_resid_post}

claims:
  neurons:
    model: distilbert/distilgpt2
    task: sva
    circuit: neurons.txt
    methods: [mean, resample]
    random_prompts: 24
  direction:
    model: distilbert/distilgpt2
    task: sva
    circuit: [number@end]
    methods: [mean, resample]
    random_prompts: 24
