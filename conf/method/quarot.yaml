# QuaRot without its online transforms: Hadamard rotations folded into the weights, and then GPTQ.
defaults: [gptq, _self_]
name: quarot
rotation:
  _target_: quant.solver.HadamardRotation
grid:
  _target_: quant.solver.SearchGrid
