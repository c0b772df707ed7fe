# `plus` with the grid of ../quantile_grid.py. `--config-dir` names the folder above this one.
defaults: [plus, _self_]
name: quantile
grid:
  _target_: quantile_grid.QuantileGrid
  tail: 0.005
