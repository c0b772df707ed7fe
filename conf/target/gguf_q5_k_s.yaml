defaults: [gptq, _self_]
name: gguf_q5_k_s
bits: 5
