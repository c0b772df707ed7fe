defaults: [gptq, _self_]
name: mlx
