"""What the adapters of OpenNMT-py and Eole share: both train translation models in the same way."""
