defaults: [gptq, _self_]
name: exl2
sym: true
