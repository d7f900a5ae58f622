"""Pure losses: from log-probs and the samples' fields to a loss and metrics."""
