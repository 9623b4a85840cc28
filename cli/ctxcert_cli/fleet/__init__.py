"""The commands that set up and run a fleet. Like the others, they import their libraries when they run."""
