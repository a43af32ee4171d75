"""Records which agents there are, lets them join, and finds them."""
