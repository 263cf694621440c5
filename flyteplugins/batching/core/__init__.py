"""Which records run next, and the two ways to drain them. Standard library only."""
