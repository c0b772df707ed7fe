defaults: [gptq, _self_]
name: nvfp4
bits: 4
sym: true
