defaults:
  - common
  - _self_
  - eval: default

checkpoint: ???       # a packed checkpoint, a run's folder, or a float model
reference: null       # the float model to compare with
