# A study lists claims: "this circuit carries out this task in this model".
# Paths are relative to this file. `circuitaudit check` validates it; `circuitaudit run` audits it.

tasks:
  # Columns: prompt, counterfactual, answer, foil; optionally template, split, cluster, pos_NAME.
  giving:
    file: prompts.csv
    held_out: true  # the circuit was not found on these prompts
    # chat: true  # for an instruction-tuned model
    # align: true  # if a prompt and its counterfactual differ in length
    # metric: logit_diff  # or mean_logit_diff, prob_diff, answer_prob, accuracy, kl

claims:
  s_inhibition:
    model: openai-community/gpt2  # a hub id or a folder
    task: giving  # a name above, a built-in (`circuitaudit list`) or a file
    # Heads (a9.h6) and MLPs (m8), everywhere or at positions (@end); or a built-in, or a file.
    circuit: [a7.h3@end, a7.h9@end, a8.h6@end, a8.h10@end]
    controls:  # related tasks, for specificity
      - task: sva
        related_because: Agreement also tracks the sentence's subject, but copies no name.
    methods: [mean, resample]  # the first gives the verdicts; the default adds zero
    random_prompts: 12  # for each random circuit; all of them would take longer
    # random_circuits: 30
    # replicas: {seeds: [MODEL], checkpoints: [MODEL]}  # for consistency
    # evidence: [per_prompt, completeness, minimality, hypothesis_tests]

# thresholds: {necessity: 0.10, random: 0.05, sufficiency: 0.70, specificity: 1.0, method_spread: 0.20}
# engine: {backend: auto, device: auto, dtype: float32}
