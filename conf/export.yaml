defaults:
  - common
  - _self_
  - target: gptq

checkpoint: ???       # a packed checkpoint, or a run's folder
revision: null        # a branch, a tag or a commit, if that is on the Hub
out: ???              # the new checkpoint's folder
max_shard_size: auto  # 4GiB, or 45GiB for GGUF
