defaults: [gptq, _self_]
name: nvfp4a16
bits: 4
sym: true
