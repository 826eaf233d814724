"""The report of a whole trace, which draws on every analysis."""
