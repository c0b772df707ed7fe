defaults: [gptq, _self_]
name: awq
bits: 4
