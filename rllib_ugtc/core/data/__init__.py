"""Rollouts and the replay."""
