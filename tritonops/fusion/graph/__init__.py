"""The model of a torch.fx graph that the passes share: what each node does, and what it may write to."""
