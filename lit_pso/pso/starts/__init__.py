"""What a table's log-ratio starts from, and outlier scores."""
