# Round to nearest: the baseline, which needs no calibration.
name: rtn
grid:
  _target_: quant.solver.MinMaxGrid
order: null
rounding: null
