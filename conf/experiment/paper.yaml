# @package _global_
# The GPTQ paper's protocol: 128 windows of C4, one grid for each row, and all of WikiText-2.
defaults:
  - override /dataset: c4
dataset:
  sampling: paper
nsamples: 128
groupsize: -1
act_order: false
true_sequential: false
eval:
  datasets: [wikitext2]
  windows: all
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: rtn,gptq
      wbits: 3,4
