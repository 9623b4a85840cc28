"""Finding the cells on this host, and checking them between runs."""
