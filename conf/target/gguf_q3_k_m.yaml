defaults: [gptq, _self_]
name: gguf_q3_k_m
bits: 3
sym: true
