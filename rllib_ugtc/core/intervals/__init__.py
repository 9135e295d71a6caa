"""Intervals for values, from critic samples and observed returns."""
