"""Sweeps on Tune, their statistics and their report."""
