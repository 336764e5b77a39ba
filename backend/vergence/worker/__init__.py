"""One rank's side of the engine: the weights, the caches, and the running of steps on its device."""
