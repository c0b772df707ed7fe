defaults: [gptq, _self_]
name: mxfp4a16
bits: 4
sym: true
