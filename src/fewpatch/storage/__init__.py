"""Files that are whole, versioned and checksummed, and never replace a user's work."""
