"""The state of stacks: their records and snapshots, the journal, statuses and expiry."""
