"""`make gpu-check`. This process never imports torch: each step is a command of its own."""
