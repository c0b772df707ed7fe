# @package method
scaling: null
