defaults: [gptq, _self_]
name: gguf_q5_1
bits: 5
