"""Reading calls back from a sink, and verifying them."""
