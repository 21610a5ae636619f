"""Plain data, which passes from measuring to storing and back out of a run folder."""
