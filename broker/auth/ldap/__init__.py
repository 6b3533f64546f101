"""Logins and rights from an LDAP directory."""
