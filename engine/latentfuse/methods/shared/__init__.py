"""The parts that several methods use."""
