defaults: [gptq, _self_]
name: mlc_q3f16_1
bits: 3
sym: true
