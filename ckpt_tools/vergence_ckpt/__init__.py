"""Checks a checkpoint without loading it, and writes repaired copies. `__all__` is the whole interface."""

from .checking import check, refuse_faults
from .findings import Finding, Report
from .planning import Plan, plan
from .progress import Cancelled
from .writing import prepare

__all__ = ["Cancelled", "Finding", "Plan", "Report", "check", "plan", "prepare", "refuse_faults"]
