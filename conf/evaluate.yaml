defaults:
  - common
  - _self_
  - eval: default

checkpoint: ???       # a packed checkpoint, a run's folder, a GGUF file, or a float model
revision: null        # a branch, a tag or a commit, if that is on the Hub
adapter: null         # a LoRA adapter that PEFT saved: a folder or a Hub id
reference: null       # the float model to compare with
abits: null           # rounds the matrices' inputs to 2 to 8 bits or fp8; null is as the file says
kv_bits: null         # likewise the KV cache; 16 rounds nothing
