"""What a worker tells of itself: state files, the report, metrics and the page."""
