"""torch process groups, torn down through torch's own methods."""
