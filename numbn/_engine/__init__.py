"""The mathematics of each operation, and the back ends that run it."""

from .checks import ChannelAxis
from .plan import plan_for, plan_in

__all__ = ["ChannelAxis", "arrays", "checks", "cuda", "maths", "plan_for", "plan_in"]
