# `tuned`, with its scales distilled through the whole model at every bit-width, not only at 2 bits.
defaults: [tuned, _self_]
name: distilled
distillation:
  up_to_bits: 8
