# @package _global_
# `plus` at 3 bits, whole and then without each of its parts. Scored on validation text.
wbits: 3
nsamples: 16
seqlen: 1024
eval:
  datasets: ["wikitext2:validation"]
  seqlen: 1024
  windows: 8
  prompts: []
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      without: nothing,weighting,scaling,shrinkage,target,residual,search,trials,refinement,gain
