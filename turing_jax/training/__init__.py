"""One sharded step and one loop, for every method."""
