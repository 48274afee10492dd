"""Sites, and the values recorded at them."""
