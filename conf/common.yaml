# Keys that every command takes.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

device: auto          # cpu, cuda or cuda:N
dtype: auto           # float32, float16 or bfloat16; auto is the model's own, or as precise, and fast
backend: auto         # triton, cpu or reference
max_memory: null      # a budget for the process, such as 2GiB; null is what is free
max_gpu_memory: null
json: false           # print one JSON object on standard output, and all else on standard error
plugins: []           # modules of your own that register a format; see docs/formats.md

hydra:                # commands choose their own folders, and do their own printing
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${quant.cache:}/sweeps/${now:%Y-%m-%d_%H-%M-%S}   # Hydra's own files only
    subdir: .
