"""The gates that a tier has to pass. `table` lists them."""
