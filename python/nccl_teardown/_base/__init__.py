"""What every layer uses: time, waits, threads, argument checks, patches and the process itself."""
