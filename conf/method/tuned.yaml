# `plus` on more text, and then what gradients can add.
defaults: [plus, _self_]
name: tuned
augmentation:
  _target_: quant.solver.OwnText
order:          # this and the refit cost little beside backpropagation
  _target_: quant.solver.MinPivot
refinement:
  rounds: 2
  refit: true
target:
  alpha: 0.7    # more text bears a fuller correction
guidance:
  _target_: quant.solver.EndLoss
tuning:
  _target_: quant.solver.BlockTuning
distillation:
  _target_: quant.solver.Distillation
