"""Remote files: listing, fetching and caching them."""
