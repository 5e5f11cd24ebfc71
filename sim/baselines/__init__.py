"""Other routers, modelled from their source. docs/baselines.md says where each is approximate."""
