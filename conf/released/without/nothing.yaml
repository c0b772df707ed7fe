# @package method
{}
