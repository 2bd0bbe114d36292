"""The first stage: from a file to a checked graph, its large tensors, and the role of each tensor."""
