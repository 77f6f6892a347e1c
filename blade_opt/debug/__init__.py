"""Reports, dumps, and the search for where time goes and where results depart from Torch."""

from blade_opt.debug.comparing import compare
from blade_opt.debug.tools import dump, profile

__all__ = ["compare", "dump", "profile"]
