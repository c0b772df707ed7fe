# @package method
weighting: null
