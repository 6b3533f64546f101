"""The front end for MQTT 3.1, 3.1.1 and 5.0."""
