"""The MQTT store: one Raft group for each vhost, with its sessions and retained messages."""
