"""Logins by OAuth 2 access tokens, which are JWTs."""
