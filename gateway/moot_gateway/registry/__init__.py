"""Which agents there are, how they join, and how they are found."""
