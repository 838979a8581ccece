"""OpenViking's own clients against a real server. `make test-clients` installs and runs them."""
