"""What any job needs: errors, atomic files, scratch space, the cache, threads, events, the hub and ranks."""
