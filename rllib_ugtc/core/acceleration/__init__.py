"""Ways to do the same arithmetic sooner."""
