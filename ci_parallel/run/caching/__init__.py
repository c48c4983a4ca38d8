"""Jobs with `cache`. They need both a runner and the store, which do not know each other."""
