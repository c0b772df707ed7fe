# @package _global_
# What the calibration text is, scored on held-out text of both corpora.
wbits: 3
eval:
  datasets: ["wikitext2:validation", c4]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: c4,wikitext2,self
      seed: 0,1,2
