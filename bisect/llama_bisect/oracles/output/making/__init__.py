"""Small models of seeded random weights, whose tensors are those that a library asks for."""
