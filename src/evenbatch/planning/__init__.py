"""From sizes and options to batches, with NumPy and Numba alone. Private."""
