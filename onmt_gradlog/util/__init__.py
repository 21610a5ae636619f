"""Small tools that know nothing of gradients."""
