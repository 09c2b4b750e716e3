"""Commands that need no run: timing a network, and describing the environment."""
