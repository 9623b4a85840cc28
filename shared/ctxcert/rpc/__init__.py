"""What both ends of a gRPC connection have to agree on."""
