defaults: [gptq, _self_]
name: gguf_q4_1
bits: 4
