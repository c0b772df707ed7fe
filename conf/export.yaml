defaults:
  - common
  - _self_
  - target: gptq

checkpoint: ???       # a packed checkpoint, or a run's folder
out: ???              # the new checkpoint's folder
max_shard_size: 4GiB
