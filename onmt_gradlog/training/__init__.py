"""One optimizer step: the recorder, its quantities, the schedule and the guard."""
