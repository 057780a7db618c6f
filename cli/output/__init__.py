"""The output that commands share: terminal text, progress, pull-request comments and HTML pages."""
