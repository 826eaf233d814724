"""Walkthroughs: their file format, their grading and the explanatory text on screen."""
