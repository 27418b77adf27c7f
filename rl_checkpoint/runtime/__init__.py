"""Time, threads, retries and argument checks, on the standard library alone."""
