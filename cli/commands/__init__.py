"""The subcommands. Each imports its heavy modules when it runs, so that `--help` starts quickly."""
