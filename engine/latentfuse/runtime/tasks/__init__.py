"""Running methods as coroutines over the scheduler, and timing them."""
