# @package _global_
# Bit-width against group size, over three seeds.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      wbits: 2,3,4
      groupsize: 32,64,128
      seed: 0,1,2
