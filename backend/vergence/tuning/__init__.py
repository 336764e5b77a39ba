"""`vergence tune`: what fewer pixels or bits cost on the user's own files."""
