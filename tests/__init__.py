"""A regular package, or the one of this name that Avalanche installs would hide it."""
