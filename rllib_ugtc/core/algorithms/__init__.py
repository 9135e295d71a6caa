"""The updates."""
