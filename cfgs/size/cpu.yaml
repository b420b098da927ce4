# @package _global_
# Only a name: each experiment's defaults list picks its own file of this name.
