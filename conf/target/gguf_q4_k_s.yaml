defaults: [gptq, _self_]
name: gguf_q4_k_s
bits: 4
