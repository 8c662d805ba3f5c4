"""The directory in which a Spark job publishes a model per key, and from which a service loads them."""
