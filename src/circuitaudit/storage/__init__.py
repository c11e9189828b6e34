"""Atomic files, their checksums, and the published tables."""
