defaults: [gptq, _self_]
name: gguf_q6_k
bits: 6
sym: true
