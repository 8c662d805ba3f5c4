"""The tests of the service. As a package, they share a broker that stops when they end."""
