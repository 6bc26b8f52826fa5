"""Find caps and a cost by measuring the training step. Private."""
