defaults: [gptq, _self_]
name: w8a8
bits: 8
sym: true
