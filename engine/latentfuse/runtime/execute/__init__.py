"""Running one packed step on the device."""
