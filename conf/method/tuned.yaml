# `plus`, and then what gradients can add. One block is in memory at a time.
defaults: [plus, _self_]
name: tuned
augmentation:
  _target_: quant.solver.OwnText
guidance:
  _target_: quant.solver.EndLoss
tuning:
  _target_: quant.solver.BlockTuning
