"""The prediction service and its two transports: the HTTP API and the topic predictor."""
