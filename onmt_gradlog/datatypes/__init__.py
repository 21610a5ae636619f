"""Plain data, which passes from measuring to the rules, into a run folder and out of it."""
