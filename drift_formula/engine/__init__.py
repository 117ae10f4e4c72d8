"""Tensors into estimates: base distributions, flows, one likelihood and its optimisers."""
