# @package _global_
# How many windows the calibration needs.
wbits: 3
seqlen: 1024
eval:
  datasets: ["wikitext2:validation"]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      nsamples: 2,8,32,128
      method: gptq,plus
      seed: 0,1,2
