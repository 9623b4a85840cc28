"""The gRPC services. They check requests and pass them on."""
