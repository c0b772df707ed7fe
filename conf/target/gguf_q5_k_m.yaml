defaults: [gptq, _self_]
name: gguf_q5_k_m
bits: 5
