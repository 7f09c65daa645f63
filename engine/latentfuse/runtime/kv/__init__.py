"""The KV pool: its size, who holds which slots, and the contexts whose rows they cache."""
