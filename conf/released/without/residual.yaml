# @package method
target:
  residual: false
