"""The second stage: from a checked graph to a torch.fx program, by calling a handler for each node."""
