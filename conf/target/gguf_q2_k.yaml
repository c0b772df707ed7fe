defaults: [gptq, _self_]
name: gguf_q2_k
bits: 2
