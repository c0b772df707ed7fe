defaults: [gptq, _self_]
name: gguf_q4_k
bits: 4
