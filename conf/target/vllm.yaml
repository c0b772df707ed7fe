defaults: [gptq, _self_]
name: vllm
sym: true
