"""The Kafka backend of the message log."""
