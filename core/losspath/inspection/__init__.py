"""Module inspection: the subgraph of a module, and the values and formula of each activation."""
