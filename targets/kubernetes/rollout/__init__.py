"""Work on live objects during an update: waiting for them, diagnosing them, and moving replicas and traffic."""
