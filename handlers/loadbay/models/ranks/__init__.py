"""The ranks of one worker: their group, their channels, and the loop of a rank other than 0."""
