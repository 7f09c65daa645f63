"""From a transformers checkpoint to the one decoder."""
