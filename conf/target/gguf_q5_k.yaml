defaults: [gptq, _self_]
name: gguf_q5_k
bits: 5
