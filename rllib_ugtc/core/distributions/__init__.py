"""Action distributions, with their gradients written out."""
