"""A trained policy, and what is made of it. Imports no Ray."""
