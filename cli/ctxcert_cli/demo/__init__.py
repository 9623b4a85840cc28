"""A small real model on an embedded llama.cpp, so that ctxcert can be tried with nothing else installed."""
