"""What tells users what the reducer has absorbed, and what no reducer can."""
