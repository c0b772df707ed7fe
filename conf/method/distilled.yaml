# `tuned`, and then its scales trained on KL through the whole model. It pays at 2 bits.
defaults: [tuned, _self_]
name: distilled
distillation:
  _target_: quant.solver.Distillation
