defaults:
  - common
  - _self_
  - eval: default
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

checkpoint: ???       # a packed checkpoint, a run's folder, or a float model
reference: null       # the float model to compare with
