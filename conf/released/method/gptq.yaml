# GPTQ as in the paper.
defaults: [rtn, _self_]
name: gptq
order:
  _target_: quant.solver.ActOrder
rounding:
  _target_: quant.solver.Sweep
