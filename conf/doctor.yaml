defaults:
  - common
  - _self_

checkpoint: ???       # a checkpoint, a run's folder, a GGUF file, or a bare state dict
revision: null        # a branch, a tag or a commit, if that is on the Hub
reference: null       # the float model that it was made from
repair: null          # a folder for a repaired copy
