"""Other processes on this host: a backend's, and the children that we start."""
