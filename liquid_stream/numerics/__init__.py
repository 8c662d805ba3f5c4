"""Array utilities, linear algebra, and the threading, locking and signal handling around kernels."""
