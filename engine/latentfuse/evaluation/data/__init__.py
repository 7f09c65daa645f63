"""Question files and benchmarks, read into problems."""
