# The GPTQ safetensors folder: `gptq` if the grid is symmetric, else `gptq_v2`.
name: gptq
