"""Turns the blocks of constraints.ini into the rules that every message must pass."""

from .checks import time_limit_on_checks
from .loader import load_constraints, parse_constraints
from .rules import Constraints, Rule, RuleBlock, Violation, all_surely_pass, first_violation

__all__ = [
    "Constraints",
    "Rule",
    "RuleBlock",
    "Violation",
    "all_surely_pass",
    "first_violation",
    "load_constraints",
    "parse_constraints",
    "time_limit_on_checks",
]
