defaults: [gptq, _self_]
name: fp8_dynamic
bits: 8
sym: true
