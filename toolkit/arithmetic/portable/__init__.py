"""Arithmetic that gives the same bits on any processor, on stock PyTorch. See docs/how-it-works/portable.md.

Each operation of torch's is one of three. It is `plain`, and keeps its kernel; or it has a kernel in the `table`; or it
is refused as soon as it meets a float.
"""
