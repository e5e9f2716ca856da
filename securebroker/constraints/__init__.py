"""Turns the blocks of constraints.ini into the rules that every message must pass."""

from .loader import load_constraints, parse_constraints
from .rules import Constraints, Rule, first_violation

__all__ = ["Constraints", "Rule", "first_violation", "load_constraints", "parse_constraints"]
