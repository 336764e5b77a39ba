"""Hard but legal input, sent to a server of our own on 127.0.0.1. `make trials` runs it; tests/web has it small."""
