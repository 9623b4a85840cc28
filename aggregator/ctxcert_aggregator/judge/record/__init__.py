"""Writing the evidence up as a record."""
