"""Methods, settings and presets. Imports neither torch nor Ray, so that mistakes show at once."""
