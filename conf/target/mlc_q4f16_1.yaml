defaults: [gptq, _self_]
name: mlc_q4f16_1
bits: 4
sym: true
