defaults: [gptq, _self_]
name: mlc_q4f16_0
bits: 4
sym: true
