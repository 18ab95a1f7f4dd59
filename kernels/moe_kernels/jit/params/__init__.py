"""The kernels' arguments, one module for each folder of `cuda/`. The C++ structs of the same names explain them."""
