"""From messages to a prompt: text, chat templates and media. It runs before a request reaches the engine's thread."""
