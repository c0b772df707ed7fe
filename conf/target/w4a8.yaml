defaults: [gptq, _self_]
name: w4a8
bits: 4
sym: true
