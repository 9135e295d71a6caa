"""An agent's networks, put together."""
