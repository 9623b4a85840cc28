"""Pure and synchronous: facts, samples, policy and time in; verdicts, sentences and the next run out."""
