defaults: [default, _self_]
datasets: []
prompts: []
