"""The two databases, and what makes a function a transaction on either."""
