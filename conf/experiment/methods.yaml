# @package _global_
# Every method that needs no backpropagation under one protocol, with float and 8-bit activations.
defaults:
  - override /dataset: c4
  - override /target: mlx   # whose zero points need not be integers, as HQQ requires
wbits: 4
groupsize: 64
embedding_bits: 8
head_bits: 8
nsamples: 16
seqlen: 512
eval:
  datasets: [wikitext2]
  seqlen: 512
  windows: 8
  prompts: []
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: rtn,hqq,awq,smoothquant,gptq,quarot,plus
      abits: null,8
