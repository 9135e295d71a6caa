"""Networks, their normalisers, and the one protocol through which algorithms use them."""
