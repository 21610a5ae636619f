"""How often the findings name a planted fault, and how often they accuse a healthy run."""
