"""What recording costs, beside stock OpenNMT-py and the peers. See docs/performance.md."""
