# @package method
grid:
  _target_: quant.solver.MinMaxGrid
