"""From users' files and arrays to samples, with their copies, groups and splits."""
