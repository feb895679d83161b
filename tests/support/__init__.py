"""What the tests share: child processes with hard limits, and what runs inside them."""
