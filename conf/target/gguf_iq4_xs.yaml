defaults: [gptq, _self_]
name: gguf_iq4_xs
bits: 4
sym: true
