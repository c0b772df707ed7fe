# @package _global_
# The first share of the Hessian's mean diagonal that is added to it.
wbits: 3
eval:
  datasets: ["wikitext2:validation"]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      damp: 0.0001,0.001,0.01,0.1,1.0
      method: gptq,plus
