defaults: [gptq, _self_]
name: gguf_q4_k_m
bits: 4
