# Round to nearest: the baseline, which needs no calibration.
# Every method has these parts, and null switches one off. docs/methods.md explains them.
name: rtn
rotation: null
weighting: null
scaling: null
shrinkage: null
order: null
target: null
grid:
  _target_: quant.solver.MinMaxGrid
rounding: null
refinement: null
gain: null
augmentation: null
guidance: null
tuning: null
distillation: null
