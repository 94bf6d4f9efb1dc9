"""Records what decides the time of an emulated step. src/timing/ puts a price on it."""
