"""From a checkpoint's tensors to the weights of one rank."""
