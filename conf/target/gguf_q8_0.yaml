defaults: [gptq, _self_]
name: gguf_q8_0
bits: 8
sym: true
