defaults: [gptq, _self_]
name: gguf_q3_k
bits: 3
sym: true
