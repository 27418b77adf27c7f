"""Drivers for inference servers, and the HTTP client that they share."""
