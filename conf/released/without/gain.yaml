# @package method
gain: null
