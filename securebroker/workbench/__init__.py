"""Trying, inferring and comparing constraints, away from any running broker."""
