# The figures at the end of docs/discovery.md.
tasks:
  flipped: {file: ../tests/reference/discovery/flipped.csv, bos: true, discovery: 0.5}
  three_names: {builtin: ioi, prompts: 72}
claims:
  edges:
    model: openai-community/gpt2
    task: flipped
    circuit: {propose: {parts: edges, top: 756}}
    methods: [resample]
    random_circuits: 0
    evidence: [size_curve]
  without_three_heads:
    model: openai-community/gpt2
    task: three_names
    circuit:
      [a0.h1@S2, a0.h10@S2, a2.h2@S1_next, a3.h0@S2, a4.h11@S1_next, a5.h5@S2, a5.h8@S2,
       a5.h9@S2, a6.h9@S2, a7.h3@end, a9.h0@end, a9.h6@end, a9.h7@end, a9.h9@end, a10.h0@end,
       a10.h1@end, a10.h2@end, a10.h6@end, a10.h7@end, a10.h10@end, a11.h2@end, a11.h9@end,
       a11.h10@end]
    methods: [mean]
    random_circuits: 0
    evidence: [repair]
