"""Moving norms into weights. Nothing here imports Numba. Each part uses only those above it:

algebra      One norm and one weight, in any layout.
checkpoints  Named arrays and their files, where a plan says which norm follows which layer.
rules        Graphs, seen through a view that is the same for every format.
adapters     Each graph format, to that view and back.
"""

__all__ = ["adapters", "algebra", "checkpoints", "rules"]
