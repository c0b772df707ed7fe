# HQQ: fit each zero point to the weights alone, and round to nearest. It needs no calibration.
# Its zero points are not integers, so it needs a format such as target=mlx or gguf_q4_1.
defaults: [rtn, _self_]
name: hqq
grid:
  _target_: quant.solver.HalfQuadraticGrid
