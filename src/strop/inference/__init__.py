"""Using a tuned model: batch inference, evaluation, other tasks than writing, and export."""
