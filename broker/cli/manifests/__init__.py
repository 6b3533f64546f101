"""Turns the manifests of RabbitMQ's topology operator into entries of a definitions file.

Only their structure is checked here. The cluster validates their content.
"""
