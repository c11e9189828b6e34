"""The study: its keys, its file, and the limits on what a user gives."""
