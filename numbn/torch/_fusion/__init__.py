"""Fusing each norm with the sum and activation that follow it, in code that nobody wrote for that.

No parent module is changed. `analysis` only predicts, once, what will read each norm's output. At
such a site the norm returns a `pending` tensor, which gives the fused result to the reader that was
predicted, and becomes the ordinary output for any other. So a wrong prediction costs only time.
"""

from .analysis import find_sites
from .pending import start
from .sites import SITES, site_in

__all__ = ["SITES", "find_sites", "site_in", "start"]
