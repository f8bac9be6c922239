"""One model on many devices: who holds which share, loading the shares, and running on them."""
