"""The app's side of the engine: it plans memory and steps, and leaves all tensors to the workers."""
