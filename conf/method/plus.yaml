# GPTQ with error correction, channel scaling, grid search and refinement. No backpropagation.
defaults: [gptq, _self_]
name: plus
weighting:
  _target_: quant.solver.TokenWeighting
scaling:
  _target_: quant.solver.BalancedScaling
shrinkage:
  _target_: quant.solver.SamplingNoise
target:
  _target_: quant.solver.CorrectedTarget
grid:
  _target_: quant.solver.SearchGrid
rounding:
  _target_: quant.solver.TrialSweep
refinement:
  _target_: quant.solver.Descent
  rounds: 4
  refit: false
gain:
  _target_: quant.solver.Unbiased
