defaults: [gptq, _self_]
name: gguf_q5_0
bits: 5
sym: true
