"""Describes users' dictionaries and directions from their files, without loading the weights."""
