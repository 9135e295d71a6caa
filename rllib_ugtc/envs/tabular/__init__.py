"""Finite MDPs, whose exact values are known."""
