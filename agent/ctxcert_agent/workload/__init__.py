"""What is sent: seeded source code, planted facts and the questions about them."""
