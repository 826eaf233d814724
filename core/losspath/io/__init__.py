"""File input and output.

`formats` identifies a file for `archives` (numbers) and `datasets` (records).
"""
