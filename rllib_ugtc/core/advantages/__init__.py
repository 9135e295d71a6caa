"""GAE, UGTC's gate, and the critics that they read."""
