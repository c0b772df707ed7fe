# @package method
target: null
