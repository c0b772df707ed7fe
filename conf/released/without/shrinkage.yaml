# @package method
shrinkage: null
