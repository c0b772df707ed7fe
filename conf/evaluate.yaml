defaults:
  - common
  - _self_
  - eval: default

checkpoint: ???       # a packed checkpoint, a run's folder, a GGUF file, or a float model
revision: null        # a branch, a tag or a commit, if that is on the Hub
reference: null       # the float model to compare with
