"""The mathematics of each operation, and the back ends that run it."""
