"""What stands behind a `Worker`: its engine's life in this process."""
