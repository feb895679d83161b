"""abort_after: a deadline around collectives, after which the program carries on."""
