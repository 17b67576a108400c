"""What made the peak of a step, and what would lower it."""
