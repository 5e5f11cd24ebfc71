"""Traffic to replay: files in several formats, and built-in workloads."""
