"""The `samerun` command, one file per subcommand."""
