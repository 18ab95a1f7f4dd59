"""The backward pass, and the operators through which autograd and torch.compile reach it."""
