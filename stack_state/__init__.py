"""What is deployed and what has happened: records, stack snapshots, the journal, statuses and expiry."""
