# GPTQ safetensors. Every format has these keys; docs/formats.md explains each format.
name: gptq
bits: null      # the bit-width that the format's name implies
sym: false      # whether it needs a symmetric grid
shards: 1       # the GPUs that vLLM or MLC will split each matrix over
version: auto   # of GPTQ's zero points: 1 or 2; auto is 1 for a symmetric grid
