"""The vision tower and the audio encoder: from an item to rows of embeddings."""
