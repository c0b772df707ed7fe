# wandb sweep docs/examples/wandb_sweep.yaml, and then `wandb agent` on each machine.
program: quant.run
method: grid
metric:
  name: eval/wikitext2:validation/kl
  goal: minimize
parameters:
  wbits:
    values: [2, 3, 4]
  groupsize:
    values: [32, 64]
  seed:
    values: [0, 1, 2]
command:
  - ${env}
  - python
  - -m
  - ${program}
  - wandb.mode=online
  - eval.datasets=[wikitext2:validation]
  - ${args_no_hyphens}
