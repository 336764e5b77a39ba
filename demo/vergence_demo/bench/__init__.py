"""`vergence bench`: the same requests through our engine and through transformers, beside the hardware's limits."""
