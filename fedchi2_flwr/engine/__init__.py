"""Running a study: its plan, its rounds and its secure sums. No Flower."""
