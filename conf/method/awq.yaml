# AWQ: scale each input channel by its activations, clip the weights, and round to nearest.
defaults: [rtn, _self_]
name: awq
scaling:
  _target_: quant.solver.AwqScaling
rounding:
  _target_: quant.solver.ClippedNearest
