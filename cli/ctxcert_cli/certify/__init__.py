"""Running one certification on this machine."""
