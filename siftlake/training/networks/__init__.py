"""Network architectures and their losses.

The names of submodules, parameters and buffers in the heads are the keys of `head.safetensors`. Renaming one makes
stored models unloadable.
"""
