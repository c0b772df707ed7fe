# @package method
refinement: null
