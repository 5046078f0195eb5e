"""Reports of waits that last too long, and the thread that lets Ctrl-C end them."""
