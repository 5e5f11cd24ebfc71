"""What a trace could get from caching, what keeps it from that, and what it is worth."""
