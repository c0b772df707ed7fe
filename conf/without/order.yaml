# @package method
# For a method with min-pivot order. `plus` has act-order already.
order:
  _target_: quant.solver.ActOrder
