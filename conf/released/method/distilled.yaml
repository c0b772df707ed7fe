# `tuned`, with its scales trained on KL through the whole model at every width, not only at 2 bits.
defaults: [tuned, _self_]
name: distilled
distillation:
  up_to_bits: 8
