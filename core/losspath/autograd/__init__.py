"""Objects, arrows, and the graph of named sites that runs forward and backward."""
