"""What a worker tells of itself: state files and metrics."""
