# SmoothQuant: move the activations' outliers into the weights, and round to nearest.
# It is meant for quantized activations, as with target=w8a8 or abits=8.
defaults: [rtn, _self_]
name: smoothquant
scaling:
  _target_: quant.solver.SmoothScaling
rounding:
  _target_: quant.solver.Nearest
