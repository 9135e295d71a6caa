"""Thin adapters that make `core` an RLlib Algorithm."""
