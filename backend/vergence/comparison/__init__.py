"""Sets the engine, or another server, against transformers, and names the stage where they part."""
