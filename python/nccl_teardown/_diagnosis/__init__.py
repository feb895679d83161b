"""Says who caused a stuck or failed ending. Nothing here waits, or needs torch."""
