"""Running a norm and the activation after it as one pass, in code that nobody wrote for that.

A *site* is a call of a norm whose output goes straight into the next calls, its *followers*, so
that nothing else can see it. Sites are found in an `nn.Sequential`, and in the source of a module's
methods. No code of the user's runs to find them, and each call checks its modules again.

activations   Which activation a follower computes.
calls         What runs at a site: one fused call, or else the calls as they were written.
source        Finding the sites in a method, and making a copy of it that uses `calls`.
frozen        The frozen norms of torchvision, timm and transformers.
"""

__all__ = ["activations", "calls", "frozen", "source"]
