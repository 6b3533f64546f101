"""The parts of `leveret migrate`, which moves another broker's definitions and messages here."""
