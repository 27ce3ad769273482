"""What the engine learns from answers: last errors, which members of a split to withdraw, and shadows."""
