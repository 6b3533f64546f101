"""Takes, verifies and restores backups. `docs/backup-format.md` describes their files."""
