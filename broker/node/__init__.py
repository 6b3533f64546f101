"""One node as a whole: its settings, its wiring and its process."""
