# Trellis codes. `parts` take the place of the method's, and null switches one off.
defaults: [gptq, _self_]
name: trellis
sym: true
parts:
  transform:
    _target_: quant.solver.RandomHadamard
  order:
    _target_: quant.solver.TileOrder
  rounding:
    _target_: quant.solver.ViterbiSweep
  scaling: null
  refinement: null
