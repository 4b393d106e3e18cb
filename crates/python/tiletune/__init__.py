"""tiletune's kernels for Python. Importing this loads nothing.

`tiletune.ops` has the GPU kernels as torch operators. `tiletune.cpu` is the CPU expert layer on torch tensors, and
`tiletune.kt` offers it in kt-kernel's place.
"""
