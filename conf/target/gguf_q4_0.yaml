defaults: [gptq, _self_]
name: gguf_q4_0
bits: 4
sym: true
