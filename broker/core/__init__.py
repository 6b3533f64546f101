"""The rules that hold in every protocol. Each front end parses, calls these and encodes."""
