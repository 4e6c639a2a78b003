"""What the cache folders share: a limit on their size, and threads that may never return."""
