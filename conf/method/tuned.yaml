# `plus` with added self-generated calibration, gradient guidance, block tuning and distillation.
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
  alpha: 0.7    # more calibration text allows a stronger error correction
guidance:
  _target_: quant.solver.EndLoss
tuning:
  _target_: quant.solver.BlockTuning
distillation:
  _target_: quant.solver.Distillation
