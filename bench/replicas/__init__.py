"""What replicas and the endpoint picker cost and keep. Run it with `make bench-replicas`."""
