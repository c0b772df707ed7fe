defaults: [gptq, _self_]
name: gguf_iq4_nl
bits: 4
sym: true
