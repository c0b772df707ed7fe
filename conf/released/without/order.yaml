# @package method
order:
  _target_: quant.solver.ActOrder
