defaults: [gptq, _self_]
name: fp8_block
bits: 8
sym: true
