"""PyBullet's tasks, in batches."""
