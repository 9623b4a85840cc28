"""modeld, the inference daemon of contenox v0.36: JSON over gRPC, with one slot."""
