defaults: [gptq, _self_]
name: compressed_tensors
