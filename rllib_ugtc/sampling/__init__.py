"""A policy stepping envs, to train and to be scored."""
