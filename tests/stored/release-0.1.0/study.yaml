tasks:
  asked: {file: asked.csv}
  told: {file: told.csv, metric: prob_diff, held_out: true}
claims:
  true_circuit:
    model: {name: models/true, step: 1000}
    task: asked
    circuit: {roles: {first: [a0.h2], second: [a1.h5@end]}}
    controls: [{task: told, related_because: It recalls the same cues.}]
    random_circuits: 10
    corpus: corpus.txt
    evidence: [per_prompt, completeness, minimality]
    replicas:
      seeds: [models/seed]
      checkpoints: [{name: models/early, step: 400}]
  edges:
    model: models/true
    task: asked
    circuit: {file: edges.json, top: 3}
    methods: [resample, mean_global]
    random_circuits: 3
    evidence: []
  proposed:
    model: models/true
    task: told
    circuit: {propose: {top: 1}}
    controls: [asked]
    methods: [resample_shuffled, mean_clean]
    random_circuits: 3
    random_match: layer
    evidence: [size_curve]
  whole_model:
    model: models/true
    task: asked
    circuit: all_heads.txt
    methods: [mean]
    random_circuits: 1
    evidence: []
bootstrap: 200
