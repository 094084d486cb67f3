"""Kernels on contiguous channels-last tensors [N, T, H, W, C].

A row is one position (n, t, h, w), and a tap is one position of a kernel.
"""
