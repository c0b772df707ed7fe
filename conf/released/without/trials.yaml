# @package method
rounding:
  _target_: quant.solver.Sweep
