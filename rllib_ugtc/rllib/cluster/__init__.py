"""Ray's resources and actors."""
