defaults:
  - common
  - _self_
  - dataset: auto
  - method: plus
  - target: gptq
  - eval: default
  - without: nothing    # takes one part out of the method
  - experiment: null

model: HuggingFaceTB/SmolLM2-135M   # a Hub id or a folder
revision: null        # a branch, a tag or a commit, if that is on the Hub
out: null             # null is outputs/<model>-<hash of the run's identity>
dry_run: false
max_shard_size: auto  # 4GiB, or 45GiB for GGUF
dequantize: false     # true takes a GPTQ, FP8 or MXFP4 model as the source

wbits: ${quant.either:${target.bits},4}   # 2, 3, 4 or 8; some formats have 5, 6 and 7
groupsize: auto       # inputs per scale; -1 is a whole row
sym: ${target.sym}    # false, unless the format needs it
bpw: null             # a budget in stored bits per weight, met by mixed precision; replaces wbits
overrides: []         # PATTERN:BITS or PATTERN:BITS:GROUPSIZE; the first match wins
skip: []              # patterns of matrices to leave in float
head_bits: null
embedding_bits: null
abits: null           # rounds the matrices' inputs to 2 to 8 bits or fp8; null is as the target does
kv_bits: null         # likewise the KV cache; compressed-tensors targets store the scales of fp8

nsamples: auto
seqlen: auto
seed: 0

damp: 0.01            # the first share of the Hessian's mean diagonal that is tried
act_order: true
static_groups: true   # false fits each group's grid when the sweep reaches it
true_sequential: true

phases: {}            # steps of your own, as in phases.NAME._target_=module.Class

wandb:
  mode: disabled      # offline or online
  project: quant
  entity: null
  group: null         # null groups the jobs of one multirun
