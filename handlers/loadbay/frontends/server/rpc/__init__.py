"""The gRPC port. Importing grpc is slow, so `server.py` does it while the workers start."""
